// Whether a gain is real: the difference between two evaluations, row by row.

const scoredEvaluations = runs.flatMap((run, index) => run.rewards.map(one =>
  ({...one, key: `${index}-${one.step}`, run, label: runs.length > 1 ? `${run.name}, step ${one.step}` : `step ${one.step}`})));

// Student's 97.5% point. From 5 degrees of freedom on, Fisher's series gives it to three places.
function tPoint(degrees) {
  const terms = [1.959964, 2.372272, 2.822499, 2.555850, 1.589534];
  return [12.706, 4.303, 3.182, 2.776][degrees - 1] ?? terms.reduce((sum, term, power) => sum + term / degrees ** power, 0);
}

function describeGain(before, after) {
  if (before.held_out !== after.held_out) return "These two were scored on other rows or by other rewards, and cannot be paired.";
  const pairs = Object.entries(after.rows).flatMap(([set, own]) => own.map((value, row) => [before.rows[set]?.[row], value]));
  const differences = pairs.filter(pair => pair.every(Number.isFinite)).map(([first, second]) => second - first);
  const count = differences.length;
  if (count < 2) return "It takes two rows or more to tell.";
  const gain = mean(differences);
  const half = tPoint(count - 1) * Math.sqrt(mean(differences.map(one => (one - gain) ** 2)) / (count - 1));
  const signed = x => `${x > 0 ? "+" : ""}${short(+x.toFixed(6))}`;
  const [better, worse] = [1, -1].map(sign => differences.filter(one => Math.sign(one) === sign).length);
  return `Paired difference in held-out reward: ${signed(gain)}, with a 95% interval from ${signed(gain - half)} to ${signed(gain + half)}. ` +
    `Of ${count} rows, ${better} got better and ${worse} worse. ` +
    (Math.abs(gain) > half ? "The interval leaves out 0." : "The interval holds 0, so this may be chance.");
}

// By default a run's first and last evaluation, or the last of the first two runs.
function drawGain(view) {
  byId("gain").hidden = scoredEvaluations.length < 2;
  if (byId("gain").hidden) return;
  const lasts = [...Map.groupBy(scoredEvaluations, one => one.run).values()].map(own => own.at(-1));
  const usual = lasts.length > 1 ? lasts : [scoredEvaluations.find(one => one.held_out === lasts[0].held_out), lasts[0]];
  const chosen = ["before", "after"].map((id, place) => {
    const one = scoredEvaluations.find(({key}) => key === view[id]) ?? usual[place];
    fill(id, scoredEvaluations.map(({key, label}) => [key, label]), one.key);
    return one;
  });
  byId("difference").textContent = describeGain(...chosen);
}

function listenToGain() {
  for (const id of ["before", "after"]) byId(id).onchange = () => go({[id]: byId(id).value});
}
