// Bars on one scale. A row has a function for its `label`, and `parts` of [colour, name, nanoseconds].
function stackedBars(title, rows) {
  const totalOf = (row) => sum(row.parts.map((part) => Math.max(part[2], 0)));
  const longest = largest(rows.map(totalOf)) || 1;
  const bars = rows.map((row) => {
    const parts = row.parts.filter((part) => part[2] > 0);
    return make(
      "div",
      { className: "bars" },
      make("p", {}, row.label()),
      make("div", { className: "bar" }, ...parts.map(([colour, , ns]) => make("span", { className: colour, style: { width: share(ns, longest) } }))),
      make("p", { className: "legend" }, ...parts.map(([colour, name, ns]) => swatch(colour, `${name} ${duration(ns)}`))),
    );
  });
  return rows.length ? make("figure", {}, make("figcaption", {}, make("b", {}, title)), ...bars) : "";
}

const GPU_PARTS = [["compute", "compute"], ["communication", "exposed communication"], ["copy", "exposed copies"], ["idle", "idle"]];

// Each subject has a `label`, and may have `phases` and the GPU's `parts`.
function timeBars(subjects, per) {
  const phases = ({ label, phases }) => (phases ? { label, parts: Object.entries(phases).map(([name, ns]) => [`phase-${name}`, name, ns]) } : []);
  const parts = ({ label, parts }) => (parts ? { label, parts: GPU_PARTS.map((part, n) => [...part, parts[n]]) } : []);
  return [stackedBars(`Phases of the mean ${per}`, subjects.flatMap(phases)), stackedBars(`The GPU in the median ${per}`, subjects.flatMap(parts))];
}
