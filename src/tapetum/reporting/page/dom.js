"use strict";
// Elements, numbers and the page's data.

const byId = id => document.getElementById(id);
const parsed = new Map();

function data(id) {
  if (!parsed.has(id)) parsed.set(id, JSON.parse(byId(id)?.textContent ?? "null"));
  return parsed.get(id);
}

const runs = data("runs");
const DRAWN = ["svg", "path", "line", "rect", "text"];

// Strings become text nodes, so nothing from a model or a dataset is ever read as markup.
function make(tag, attributes, ...children) {
  const node = DRAWN.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function short(x) {
  const size = Math.abs(x);
  if (x !== 0 && (size < 1e-3 || size >= 1e6)) return x.toExponential(1);
  return String(+x.toPrecision(size < 1000 ? 3 : 6));
}

const distinct = values => [...new Set(values)];
const colour = index => `color: var(--series-${index % 6})`;
const mean = values => values.reduce((sum, value) => sum + value, 0) / values.length;
const nearest = (values, wanted) => values.reduce((a, b) => Math.abs(b - wanted) < Math.abs(a - wanted) ? b : a);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
