// Names come from other people's files, so they enter the page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const PARTS = { compute: "compute", exposed_comm: "exposed communication", exposed_memory: "exposed copies", idle: "idle" };
const rankNamed = new Map(data.ranks.map((rank) => [rank.rank, rank]));

function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

function makeSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// Shows a section, and returns a finder for its elements.
function reveal(id) {
  const section = document.getElementById(id);
  section.hidden = false;
  return (selector) => section.querySelector(selector);
}

function duration(ns) {
  for (const [unit, size] of [["s", 1e9], ["ms", 1e6], ["\u00b5s", 1e3]]) {
    const value = ns / size;
    if (value >= 0.9995) return `${value.toFixed(value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2)} ${unit}`;
  }
  return ns ? `${Math.round(ns)} ns` : "0";
}

const share = (part, whole) => `${(100 * part) / whole}%`;
const largest = (values) => values.reduce((most, value) => (value > most ? value : most), 0);
const rankLabel = (rank) => `rank ${rank.rank}${rank.host ? ` ${rank.host}` : ""}`;
const swatch = (colour, label) => make("span", {}, make("i", { style: { background: `var(--${colour})` } }), label);
const partSwatches = () => (data.hasGpu ? Object.entries(PARTS).map((part) => swatch(...part)) : []);

function timeAxis(length) {
  return make("div", { className: "axis" }, ...[0, 1, 2, 3, 4].map((n) => make("span", {}, duration((length * n) / 4))));
}

function offer(select, labels, chosen, draw) {
  select.append(...labels.map((label) => new Option(label)));
  select.selectedIndex = Math.max(chosen, 0);
  select.onchange = () => draw(select.selectedIndex);
  select.onchange();
}

// `describe` gets the pointer's place in the element, as pixels and as a share of its width.
function withTip(element, describe) {
  const tip = document.getElementById("tip");
  element.onmousemove = (event) => {
    const box = element.getBoundingClientRect();
    const x = event.clientX - box.left;
    tip.textContent = describe(x, event.clientY - box.top, x / box.width) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  };
  element.onmouseleave = () => (tip.hidden = true);
  return element;
}
