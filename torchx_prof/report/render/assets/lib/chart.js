// A chart of points over a number. Everything is placed in shares of its box, so it needs no width to draw.
// A series has `points` of [x, y, ...], a `colour` and a `shape`: `line`, `dots` or `slices`, perhaps `big`.
function chart({ title, series, xRange, formatX, formatY, describe, onOpen, top, yUnit = 1, log = false, bands = [], marks = [], labels = [], legend = [] }) {
  const points = series.flatMap((one) => one.points.map((point) => ({ point, one }))).sort((a, b) => a.point[0] - b.point[0]);
  const values = points.map(({ point }) => point[1]);
  const [left, right] = xRange;
  const low = log ? smallest(values.filter((value) => value > 0)) / 1.5 : 0;
  const high = top ?? (largest(values) * (log ? 1.5 : 1.12) || 1);
  const x = (value) => clamp((value - left) / (right - left || 1), 0, 1);
  const y = (value) => 1 - clamp(log ? Math.log(Math.max(value, low) / low) / Math.log(high / low) : value / high, 0, 1);
  const at = (point) => `${(1000 * x(point[0])).toFixed(1)} ${(1000 * y(point[1])).toFixed(1)}`;
  const outlines = {
    // [x, y, whether a new line begins].
    line: (own) => own.map((point, n) => (n && !point[2] ? `L${at(point)}` : `M${at(point)}h0`)).join(""),
    dots: (own) => own.map((point) => `M${at(point)}h0`).join(""),
    // [x, y, end]. A slice that does not begin where the last one ended is not joined to it.
    slices: (own) => own.map((p, n) => `${own[n - 1]?.[2] === p[0] ? "L" : "M"}${at(p)}L${at([p[2], p[1]])}`).join(""),
  };
  const paths = series
    .filter((one) => one.points.length)
    .map((one) => makeSvg("path", { d: outlines[one.shape.replace("big ", "")](one.points), class: `${one.shape} ${one.colour}` }));
  const placed = (className, style, ...children) => make("span", { className, style }, ...children);
  const levels = log ? logTicks(low, high) : ticks(0, high / yUnit, 4).map((value) => value * yUnit);
  const side = (value) => (x(value) > 0.6 ? " before" : "");
  const cursor = make("span", { className: "cursor", hidden: true });
  const plot = make(
    "div",
    { className: "plot", tabIndex: 0, attributes: { role: "application", "aria-label": `${title}. The arrow keys read its points.` } },
    ...bands.map(({ from, to, label, colour }) =>
      placed(`band ${colour}${side(from)}`, { left: share(x(from)), width: share(x(to) - x(from)) }, label && make("b", {}, label)),
    ),
    ...levels.map((value) => placed("level", { top: share(y(value)) }, make("b", {}, formatY(value)))),
    ...marks.map(([value, label]) => placed(`mark${x(value) > 0.92 ? " before" : ""}`, { left: share(x(value)) }, label && make("b", {}, label))),
    ...ticks(left, right, 4.5, 1).map((value) => placed("tick", { left: share(x(value)) }, formatX(value))),
    makeSvg("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" }, ...paths),
    ...labels.map(([px, py, label]) => placed(`label${side(px)}`, { left: share(x(px)), top: share(y(py)) }, label)),
    cursor,
  );
  const readout = make("p", { className: "readout", attributes: { "aria-live": "polite" } });
  let current = -1;

  function select(index) {
    if (!points.length) return;
    const { point, one } = points[(current = clamp(index, 0, points.length - 1))];
    cursor.hidden = false;
    Object.assign(cursor.style, { left: share(x(point[0])), top: share(y(point[1])) });
    readout.textContent = describe(point, one);
  }

  plot.onpointermove = plot.onpointerdown = (event) => {
    const box = plot.getBoundingClientRect();
    const distances = points.map(({ point }) =>
      Math.hypot(box.left + x(point[0]) * box.width - event.clientX, box.top + y(point[1]) * box.height - event.clientY),
    );
    select(distances.indexOf(smallest(distances)));
  };
  plot.onclick = () => points[current] && onOpen?.(points[current].point);
  plot.onkeydown = (event) => {
    const page = Math.ceil(points.length / 10);
    const moves = { ArrowLeft: current - 1, ArrowRight: current + 1, PageUp: current - page, PageDown: current + page };
    const index = { ...moves, Home: 0, End: Infinity, ArrowUp: values.indexOf(largest(values)) }[event.key];
    if (event.key === "Enter") plot.onclick();
    if (index === undefined || event.altKey) return;
    event.preventDefault();
    select(index);
  };
  const keys = series.filter((one) => one.label && one.points.length).map((one) => swatch(one.colour, one.label));
  const caption = make("figcaption", {}, make("b", {}, title + (log ? " (log scale)" : "")), make("span", { className: "legend" }, ...keys, ...legend));
  return make("figure", { className: "chart" }, caption, plot, readout);
}

function logTicks(low, high) {
  const powers = Array.from({ length: 16 }, (_, n) => 10 ** n);
  const within = (factors) => powers.flatMap((power) => factors.map((f) => f * power)).filter((v) => v >= low && v <= high);
  return within([1, 2, 5]).length <= 6 ? within([1, 2, 5]) : within([1]);
}
