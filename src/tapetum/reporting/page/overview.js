// The top of the page: how far each run is, and its settings.

function statusLine(run, index) {
  const done = run.metrics.at(-1)?.step ?? 0;
  const planned = run.settings.steps ? ` of ${run.settings.steps}` : "";
  let state = `Unfinished: ${done}${planned} steps so far. It is still running, or was stopped`;
  if (run.finished) state = done < Number(run.settings.steps) ? `Ended early, after ${done}${planned} steps` : counted(done, "step");
  const gains = ["reward", "loss"].flatMap(key => {
    const values = run.evaluations.map(line => line[key]).filter(Number.isFinite);
    const [low, high] = ["low", "high"].map(end => run.evaluations.at(-1)?.[`${key}_${end}`]);
    const interval = Number.isFinite(low) ? ` (95%: ${short(low)} to ${short(high)})` : "";
    return values.length > 1 ? [`held-out ${key} ${short(values[0])} → ${short(values.at(-1))}${interval}`] : [];
  });
  const name = runs.length > 1 ? make("b", {style: colour(index)}, `■ ${run.name} `) : "";
  return make("p", {class: run.finished ? "soft" : "notice"}, name, [state, ...gains].join(" · "));
}

function settingsTable(keys) {
  const head = make("thead", {}, make("tr", {}, make("td", {}), ...runs.map((run, index) => make("th", {style: colour(index)}, run.name))));
  const row = key => make("tr", {}, make("th", {}, key), ...runs.map(run => make("td", {}, run.settings[key] ?? "")));
  return make("table", {}, runs.length > 1 ? head : "", make("tbody", {}, ...keys.map(row)));
}

function drawOverview() {
  const title = runs.map(run => run.name).join(" · ");
  document.title = `${title} · tapetum`;
  byId("name").textContent = title;
  byId("status").append(...runs.map(statusLine));

  const keys = distinct(runs.flatMap(run => Object.keys(run.settings)));
  const differs = key => key !== "output" && distinct(runs.map(run => run.settings[key])).length > 1;
  const first = runs.length > 1 ? keys.filter(differs) : runs[0].chosen;
  const changes = runs.flatMap(run => run.changes.map(text => runs.length > 1 ? `${run.name}: ${text}` : text));
  const settings = byId("settings");
  settings.hidden = !keys.length;
  settings.open = runs.length > 1;
  settings.firstElementChild.textContent = runs.length > 1 ? `Settings that differ: ${first.length}` : "Settings";
  settings.append(
    first.length ? settingsTable(first) : "",
    ...changes.map(text => make("p", {}, text)),
    make("details", {},
      make("summary", {}, runs.length > 1 ? "The other settings" : "Left at their defaults"),
      settingsTable(keys.filter(key => !first.includes(key)))));
}
