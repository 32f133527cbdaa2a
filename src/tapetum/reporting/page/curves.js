// Which charts the page has.

const LINES = {training: "metrics", "held-out": "evaluations"};
const TIME_PARTS = {data_seconds: "data", sample_seconds: "sampling", reward_seconds: "rewards", update_seconds: "update"};

const pointsOf = (lines, value) => lines.map(line => [line.step, Number.isFinite(value(line)) ? value(line) : null]);
const keysOf = from => distinct(runs.flatMap(run => run[LINES[from]].flatMap(Object.keys))).filter(key => key !== "step");

// A filter that stayed could hide all of that step's groups.
const opener = (from, kept = {}) => (step, run) => {
  go({from, step, run: run || "", every: "", show: "", search: "", row: "", set: "", ...kept});
  showCompletions();
};

// One run shows each named set beside the whole. Several runs show one line each.
function metricChart(from, key) {
  const series = runs.map((run, index) =>
    ({name: runs.length > 1 ? run.name : "", run: index, colour: colour(index), points: pointsOf(run[LINES[from]], line => line[key])}));
  const sets = runs.length > 1 ? [] : setNames(runs[0], from).filter(name => keysOf(from).includes(`${name}/${key}`));
  if (sets.length > 1) {
    series[0].name = "all";
    series.push(...sets.map((name, index) =>
      ({name, colour: colour(index + 1), points: pointsOf(runs[0][LINES[from]], line => line[`${name}/${key}`])})));
  }
  return chart(from === "training" ? key : `held-out ${key}`, series, {open: opener(from)});
}

function setNames(run, from) {
  const suffix = from === "training" ? "/groups" : "/rows";
  const keys = Object.keys(run[LINES[from]].at(-1) ?? {});
  return keys.filter(key => key.endsWith(suffix) && !key.startsWith("reward/")).map(key => key.slice(0, -suffix.length));
}

// When sampling overlaps the update its parts add up to more than the step, so the learner's wait stands for them.
function timeChart(run, index) {
  const overlaps = Number(run.settings["rollout.max_staleness"]) > 0 || run.metrics.some(line => line.staleness > 0);
  const parts = Object.entries(overlaps ? {update_seconds: "update"} : TIME_PARTS);
  const rest = line => Math.max(0, parts.reduce((left, [key]) => left - (line[key] ?? 0), line.step_seconds));
  const series = [
    ...parts.map(([key, name]) => ({name, points: pointsOf(run.metrics, line => line[key])})),
    {name: overlaps ? "waiting for samples" : "other", points: pointsOf(run.metrics, line => +rest(line).toFixed(3))},
  ].map((one, order) => ({...one, colour: colour(order)}));
  const title = runs.length > 1 ? `seconds a step: ${run.name}` : "seconds a step";
  const note = overlaps ? "Sampling and rewards run during earlier updates." : "";
  return chart(title, series, {stacked: true, note, open: opener("training", {run: index || ""})});
}

function drawCurves() {
  const supervised = runs.some(run => ["sft", "dpo"].includes(run.settings.method));
  const main = {
    "held-out": ["reward", "loss", "accuracy"],
    training: ["reward", ...(supervised ? ["loss"] : []), "accuracy", "margin", "teacher_kl", "length", "entropy", "grad_norm", "logprob_gap", "tied"],
  };
  const charts = keys => Object.keys(main).flatMap(from => keys(from).map(key => metricChart(from, key)));
  byId("main-charts").append(...charts(from => main[from]), ...runs.map(timeChart));
  const others = from => keysOf(from).filter(key => !main[from].includes(key));
  byId("more").addEventListener("toggle", () => byId("other-charts").append(...charts(others)), {once: true});
}
