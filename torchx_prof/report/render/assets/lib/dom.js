// Names come from other people's files, so they enter the page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);

function make(tag, properties = {}, ...children) {
  const { style, attributes = {}, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

function makeSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Calls `show` with a finder for the section's elements, if the page has that section.
function section(id, show) {
  const element = document.getElementById(id);
  if (element) show((selector) => element.querySelector(selector));
}

// These two round as the text report does.
function duration(ns) {
  for (const [unit, length] of [["s", 1e9], ["ms", 1e6], ["us", 1e3]]) {
    const value = Math.abs(ns) / length;
    if (value >= 0.9995) return `${(ns / length).toFixed(value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2)} ${unit}`;
  }
  return ns ? `${Math.round(ns)} ns` : "0";
}

function size(bytes) {
  for (const [unit, length] of [["TiB", 2 ** 40], ["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]]) {
    if (bytes >= length) return `${(bytes / length).toFixed(bytes >= 99.95 * length ? 0 : 1)} ${unit}`;
  }
  return `${Math.round(bytes)} B`;
}

// What most kernels' names share. The brackets make `split` keep it.
const KERNEL_NOISE = /(^void |at::native::|\(anonymous namespace\)::|<unnamed>::)/g;
const count = (value) => value.toLocaleString("en");
const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const share = (part, whole = 1) => `${(100 * part) / whole}%`;
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => (value > most ? value : most), -Infinity);
const smallest = (values) => -largest(values.map((value) => -value));
const median = (values) => [...values].sort((a, b) => a - b)[values.length >> 1];
const swatch = (colour, label) => make("span", {}, make("i", { className: `swatch ${colour}` }), label);
const notesOf = (notes) => notes.map((note) => make("p", { className: "note" }, note));

// Round values from `low` to `high`, at most `most` + 1 of them.
function ticks(low, high, most, least = 0) {
  const rough = Math.max((high - low) / Math.max(most, 1), least);
  if (!(rough > 0 && rough < Infinity)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.max(Math.floor(high / step) - first + 1, 0) }, (_, n) => (first + n) * step);
}
