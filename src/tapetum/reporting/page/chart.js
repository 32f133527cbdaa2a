// One chart. A series has a name, a colour, and points [step, value], where a value may be null.
// Where several runs are shown, it also has its run's number.

const PLOT = {left: 50, right: 290, top: 12, bottom: 118};
const SMOOTH_FROM = 150;  // points

// A null ends a stretch, so that no line suggests a value that was not measured.
function stretches(points) {
  const found = [[]];
  for (const point of points) {
    if (point[1] === null) found.push([]);
    else found.at(-1).push(point);
  }
  return found.filter(stretch => stretch.length);
}

function runningMean(stretch, reach) {
  return stretch.map(([step], index) =>
    [step, mean(stretch.slice(Math.max(0, index - reach), index + reach + 1).map(point => point[1]))]);
}

function drawCurve(series, place, reach) {
  const path = (kind, parts) =>
    make("path", {class: kind, style: series.colour, d: parts.map(part => `M${part.map(place).join("L")}`).join("")});
  const parts = stretches(series.points);
  const lone = series.points.length <= 12 ? parts.flat() : parts.filter(part => part.length === 1).flat();
  const dots = path("dots", lone.map(point => [point, point]));
  if (!reach) return [path("curve", parts), dots];
  return [path("curve faint", parts), path("curve", parts.map(part => runningMean(part, reach))), dots];
}

// Each series on top of those before it. All have the same steps.
function stackedTops(series) {
  let below = series[0].points.map(() => 0);
  return series.map(({points}) => {
    below = points.map(([, value], index) => below[index] + (value ?? 0));
    return points.map(([step], index) => [step, below[index]]);
  });
}

function drawBands(series, tops, place) {
  const bands = tops.map((top, index) => {
    const outline = [[top[0][0], 0], ...top, [top.at(-1)[0], 0]];
    const kind = top.length === 1 ? "dots" : "band";
    return make("path", {class: kind, style: series[index].colour, d: `M${outline.map(place).join("L")}Z`});
  });
  return bands.reverse();
}

// How far a spot is from the line through these, all as [x, y].
function distanceTo(line, [x, y]) {
  return line.reduce((least, [x1, y1], index) => {
    const [x0, y0] = line[Math.max(0, index - 1)];
    const along = ((x - x0) * (x1 - x0) + (y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2 || 1);
    const share = Math.min(Math.max(along, 0), 1);
    return Math.min(least, Math.hypot(x0 + share * (x1 - x0) - x, y0 + share * (y1 - y0) - y));
  }, Infinity);
}

// `open(step, run)` is called for a click, a tap or Enter.
function chart(title, allSeries, {stacked = false, note = "", open}) {
  const series = allSeries.filter(one => one.points.some(([, value]) => value !== null));
  if (!series.length) return "";
  const steps = distinct(series.flatMap(one => one.points.map(([step]) => step))).sort((a, b) => a - b);
  const tops = stacked ? stackedTops(series) : series.map(one => one.points);
  const values = tops.flat().map(([, value]) => value).filter(value => value !== null);
  const low = stacked ? 0 : values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const [first, last] = [steps[0], steps.at(-1)];
  const x = step => PLOT.left + (PLOT.right - PLOT.left) * (step - first) / (last - first || 1);
  const y = value => PLOT.bottom - (PLOT.bottom - PLOT.top) * (high === low ? 0.5 : (value - low) / (high - low));
  const place = ([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`;
  const reach = stacked || steps.length < SMOOTH_FROM ? 0 : Math.round(steps.length / 100);

  const cursor = make("line", {class: "cursor", y1: PLOT.top, y2: PLOT.bottom});
  const svg = make("svg",
    {viewBox: "0 0 300 140", tabindex: 0, role: "slider", "aria-label": title, "aria-valuemin": first, "aria-valuemax": last},
    ...distinct([low, (low + high) / 2, high]).flatMap(value => [
      make("line", {class: "grid", x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value)}),
      make("text", {x: PLOT.left - 5, y: y(value) + 4, "text-anchor": "end"}, short(value))]),
    make("text", {x: PLOT.left, y: 136}, first),
    make("text", {x: PLOT.right, y: 136, "text-anchor": "end"}, last),
    ...(stacked ? drawBands(series, tops, place) : series.flatMap(one => drawCurve(one, place, reach))),
    cursor);
  const readout = make("span", {class: "soft readout"});
  const legend = make("div", {class: "legend"});
  const lookups = series.map(one => new Map(one.points));
  const valuesAt = step => lookups.map(lookup => lookup.get(step) ?? null);
  const ofRuns = series.every(one => "run" in one) && series.length > 1;
  const lines = series.map(one => one.points.filter(([, value]) => value !== null).map(([step, value]) => [x(step), y(value)]));
  let shown = last;
  let picked = 0;

  function show(step) {
    shown = step;
    const texts = valuesAt(step).map(value => value === null ? "none" : short(value));
    cursor.setAttribute("x1", x(step));
    cursor.setAttribute("x2", x(step));
    if (series.some(one => one.name)) {
      readout.textContent = `step ${step}`;
      legend.replaceChildren(...series.map((one, index) =>
        make("span", {style: one.colour, class: ofRuns && index === picked ? "picked" : ""}, `■ ${one.name} ${texts[index]}`)));
    } else {
      readout.textContent = `${texts[0]} at step ${step}`;
    }
    svg.setAttribute("aria-valuenow", step);
    svg.setAttribute("aria-valuetext", `${readout.textContent} ${legend.textContent}${ofRuns ? `. Enter opens ${series[picked].name}` : ""}`);
  }

  function pointAt(event) {
    const box = svg.getBoundingClientRect();
    const spot = [(event.clientX - box.left) / box.width * 300, (event.clientY - box.top) / box.height * 140];
    const distances = ofRuns ? lines.map(line => distanceTo(line, spot)) : [0];
    picked = distances.indexOf(Math.min(...distances));
    show(nearest(steps, first + (spot[0] - PLOT.left) / (PLOT.right - PLOT.left) * (last - first)));
  }

  // Another run may have steps that this one lacks.
  function openShown() {
    const own = series[picked].points.map(([step]) => step);
    open(ofRuns ? nearest(own, shown) : shown, series[picked].run);
  }

  // A click's position is rounded to whole pixels, which on a long run is another step than the one shown.
  svg.onpointermove = svg.onpointerdown = pointAt;
  svg.onclick = openShown;
  svg.onkeydown = event => {
    const page = Math.ceil(steps.length / 10);
    const moves = {ArrowLeft: -1, ArrowRight: 1, PageDown: -page, PageUp: page, Home: -steps.length, End: steps.length};
    if (event.key === "Enter") {
      openShown();
    } else if (event.key in moves) {
      show(steps[Math.min(Math.max(steps.indexOf(shown) + moves[event.key], 0), steps.length - 1)]);
    } else if (ofRuns && ["ArrowUp", "ArrowDown"].includes(event.key)) {
      picked = (picked + (event.key === "ArrowDown" ? 1 : series.length - 1)) % series.length;
      show(shown);
    } else {
      return;
    }
    event.preventDefault();
  };
  show(steps.findLast(step => valuesAt(step).some(value => value !== null)));
  const notes = [note, reach && `The strong line is a mean of ${2 * reach + 1} steps.`].filter(Boolean).join(" ");
  return make("figure", {}, make("figcaption", {}, make("b", {}, title), readout), svg, legend, make("div", {class: "soft"}, notes));
}
