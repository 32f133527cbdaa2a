// The list of groups and its controls, drawn from the address.

const AT_ONCE = 32;
const rowKey = group => JSON.stringify([group.set, group.row]);
const allAre = (group, wanted, look) => {
  const scored = group.completions.map(look.verdict).filter(verdict => verdict !== "unscored");
  return scored.length > 0 && scored.every(verdict => verdict === wanted);
};
const someIs = (group, wanted, look) => group.completions.some(completion => look.verdict(completion) === wanted);

// Each is a label, and a function that makes the test for a group.
const FILTERS = new Map(Object.entries({
  all: ["all groups", () => () => true],
  wrong: ["all wrong", look => group => allAre(group, "wrong", look)],
  never: ["never right, at any step", look => {
    const solved = new Set(look.load(look.steps).filter(group => someIs(group, "right", look)).map(rowKey));
    return group => allAre(group, "wrong", look) && !solved.has(rowKey(group));
  }],
  mixed: ["some right, some wrong", look => group => someIs(group, "right", look) && someIs(group, "wrong", look)],
  right: ["all right", look => group => allAre(group, "right", look)],
  tied: ["equal rewards", () => ({completions}) =>
    distinct(completions.map(completion => completion.reward).filter(Number.isFinite)).length < 2],
  unscored: ["unscored", look => group => someIs(group, "unscored", look)],
  truncated: ["truncated", () => group => group.completions.some(completion => completion.truncated)],
}));

// The address as usable values. What it lacks or gets wrong takes its default.
function resolve(view) {
  const run = runs[Number(view.run)] ?? runs[0];
  const sources = Object.keys(LINES).filter(from => run.groups[from].steps.length);
  const from = sources.includes(view.from) ? view.from : sources[0] ?? "training";
  const {steps, prefix} = run.groups[from];
  const asked = view.step ? Number(view.step) : NaN;
  const lines = run[LINES[from]];
  const scored = lines.some(line => "reward" in line) || !lines.length;  // a teacher alone, or written replies, give none
  const terms = distinct(lines.flatMap(Object.keys)).filter(key => key.startsWith("reward/")).map(key => key.slice(7));
  const term = terms.includes(view.term) ? view.term : "";
  // An episode's reward is a sum over its turns, of which a part is not yet right.
  const best = term ? 0 : run.groups[from].best_episode;
  const usual = best && !run.chosen.includes("eval.pass_reward") ? best : run.settings["eval.pass_reward"];
  const pass = [view.pass, usual, 0.5].map(parseFloat).find(Number.isFinite);
  const value = completion => term ? completion.scores?.[term] : completion.reward;
  return {
    run, sources, from, steps, asked, scored, terms, term, best, pass, value,
    step: steps.length && Number.isFinite(asked) ? nearest(steps, asked) : steps.at(-1),
    every: Boolean(view.every),
    show: FILTERS.has(view.show) ? view.show : "all",
    set: setNames(run, from).includes(view.set) ? view.set : "",
    row: view.row ?? "",
    search: view.search ? new RegExp(`(${view.search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null,
    load: chosen => chosen.flatMap(step => (data(`${prefix}${step}`) ?? []).map(group => ({...group, step}))),
    verdict: completion => {
      if (!scored || completion.reward === undefined) return "";
      if (completion.reward === null || !Number.isFinite(value(completion))) return "unscored";
      return value(completion) >= pass ? "right" : "wrong";
    },
  };
}

function fill(id, choices, value) {
  byId(id).replaceChildren(...choices.map(([key, label]) => make("option", {value: key}, label)));
  byId(id).value = value;
  byId(id).parentElement.hidden = choices.length < 2;
}

// Writing to a field that already says so would move its caret.
function write(id, value) {
  if (byId(id).value !== String(value)) byId(id).value = value;
}

function drawControls(look, view) {
  const named = names => names.map(name => [name, name]);
  fill("run", runs.map((run, index) => [index, run.name]), runs.indexOf(look.run));
  fill("from", named(look.sources), look.from);
  fill("filter", [...FILTERS].map(([key, [label]]) => [key, label]), look.show);
  fill("set", [["", "any"], ...named(setNames(look.run, look.from))], look.set);
  fill("term", [["", "reward"], ...named(look.terms)], look.term);
  byId("term").parentElement.hidden = false;
  byId("rule").hidden = !look.scored;
  byId("step").max = Math.max(0, look.steps.length - 1);
  byId("step").value = look.steps.indexOf(look.step);
  byId("step").disabled = byId("every").checked = look.every;
  byId("step").setAttribute("aria-valuetext", look.step ?? "none");
  byId("step-name").textContent = look.every ? "" : look.step ?? "none";
  write("search", view.search ?? "");
  write("row", look.row);
  if (lastGesture !== "pass") write("pass", look.pass);
}

function drawNotice(look, view) {
  let notice = "";
  if (view.from && view.from !== look.from) {
    notice = `This run kept no ${view.from} completions.`;
  } else if (!look.every && Number.isFinite(look.asked) && look.steps.length && look.asked !== look.step) {
    notice = `This page has no completions of step ${look.asked}. These are of step ${look.step}, the nearest.`;
  }
  byId("notice").textContent = notice;
  byId("notice").hidden = !notice;
}

function textsOf(group) {
  return [group.prompt, group.answer, ...group.completions.flatMap(textsOfCompletion)].filter(Boolean);
}

function historyChart(look, groups) {
  if (look.row === "" || !look.every || !look.scored || distinct(groups.map(rowKey)).length !== 1) return "";
  const points = [...Map.groupBy(groups.toReversed(), group => group.step)].map(([step, own]) => {
    const values = own.flatMap(group => group.completions.map(look.value)).filter(Number.isFinite);
    return [step, values.length ? mean(values) : null];
  });
  const series = [{name: "", colour: colour(0), points}];
  return chart(`row ${look.row}: mean ${look.term || "reward"}`, series, {open: opener(look.from, {run: runs.indexOf(look.run) || "", row: look.row, set: look.set})});
}

function browse(cards = 0) {
  const view = currentView();
  const look = resolve(view);
  drawGain(view);
  drawControls(look, view);
  drawNotice(look, view);
  const groups = look.load(look.every ? look.steps.toReversed() : [look.step]);
  const ofRow = groups.filter(group => (!look.set || group.set === look.set) && (look.row === "" || group.row === Number(look.row)));
  const matching = ofRow
    .filter(FILTERS.get(look.show)[1](look))
    .filter(group => !look.search || textsOf(group).some(text => look.search.test(text)));
  drawCount(look, `${matching.length} of ${counted(groups.length, "group")}`);
  byId("history").replaceChildren(historyChart(look, ofRow));
  byId("groups").replaceChildren();

  function addCards(count) {
    const added = matching.splice(0, count).map(group => card(group, look));
    byId("groups").append(...added);
    byId("next").hidden = !matching.length;
    for (const box of added.flatMap(one => [...one.querySelectorAll("pre:has(mark)")])) {
      box.scrollTop = box.querySelector("mark").offsetTop - 40;
    }
    return added;
  }

  byId("next").onclick = () => {
    addCards(AT_ONCE)[0].querySelector("a").focus({preventScroll: true});
    keepPlace();
  };
  addCards(Math.max(cards, AT_ONCE));
}

function drawCount(look, count) {
  const {recorded, folder, cut} = look.run.groups[look.from];
  const said = [count];
  const others = look.search && !look.every && look.steps.length > 1;
  if (look.search) said.push(look.every ? `Searched ${counted(look.steps.length, "step")}` : `Searched step ${look.step} only`);
  if (look.steps.length < recorded) said.push(`This page holds ${look.steps.length} of ${recorded} steps`);
  if (cut.some(step => look.every || step === look.step)) said.push("Some groups did not fit on this page");
  if (look.steps.length < recorded || cut.length) said.push(`${folder}/ has them all`);
  byId("count").replaceChildren(`${said.join(". ")}. `, others ? link({every: 1}, "", `Search all ${look.steps.length} steps`) : "");
}

function listenToControls() {
  const keys = {run: "run", filter: "show", set: "set", term: "term"};
  for (const [id, key] of Object.entries(keys)) byId(id).onchange = () => go({[key]: byId(id).value});
  byId("from").onchange = () => go({from: byId("from").value, step: "", row: "", set: ""});
  for (const id of ["search", "row", "pass"]) byId(id).oninput = () => go({[id]: byId(id).value}, id);
  byId("step").oninput = () => go({step: resolve(currentView()).steps[byId("step").value]}, "step");
  for (const id of ["search", "row", "pass", "step"]) byId(id).onchange = () => { lastGesture = null; };
  byId("every").onchange = () => go({every: byId("every").checked ? 1 : ""});
  byId("controls").onsubmit = event => event.preventDefault();
  byId("clear").onclick = event => {
    event.preventDefault();
    go({show: "", search: "", row: "", set: "", every: ""});
  };
  byId("search").onkeydown = event => {
    if (event.key === "Enter") document.querySelector("mark")?.scrollIntoView({block: "center"});
  };
  byId("enlarged").onclick = () => byId("enlarged").close();
}
