// Two runs side by side.
for (const row of [...data.step, ...data.phases, ...Object.values(data.averages).flatMap((table) => table.rows)]) {
  // The stored one is rounded already, and rounding it again could differ from the verdict.
  row.change_pct = row.before_ns ? (100 * row.change_ns) / row.before_ns : null;
}
const signed = (format) => (value) => (value > 0 ? "+" : "") + format(value);
const CHANGE_COLUMNS = [
  ["name", "name", String],
  ["before_ns", "before", duration],
  ["after_ns", "after", duration],
  ["change_ns", "change", signed(duration)],
  ["change_pct", "%", signed((value) => `${value.toFixed(1)}%`)],
];
// Smaller changes are within the noise of most jobs, and get no colour.
const NOTABLE_SHARE = 0.02;
const changeClass = ({ change_ns }) => (Math.abs(change_ns) < NOTABLE_SHARE * data.step[0].before_ns ? "" : change_ns > 0 ? "longer" : "shorter");

function changeTable(title, rows) {
  const cells = (row) => CHANGE_COLUMNS.map(([field, , format]) => make("td", {}, row[field] === null ? "" : format(row[field])));
  const headings = CHANGE_COLUMNS.map(([, label], n) => make("th", { scope: "col" }, n ? label : title));
  const body = rows.map((row) => make("tr", { className: changeClass(row) }, ...cells(row)));
  return rows.length ? make("div", { className: "scroll" }, make("table", {}, make("thead", {}, make("tr", {}, ...headings)), make("tbody", {}, ...body))) : "";
}

section("step", (find) => {
  const named = data.step.map((row) => ({ ...row, name: row.name.replace("exposed_comm", "exposed communication").replace("exposed_memory", "exposed copies") }));
  find(".tables").append(changeTable("time", named), changeTable("phase", data.phases));
  const subjects = data.sides.map((side) => ({ ...side, label: () => make("b", {}, side.side) }));
  find(".shares").append(...timeBars(subjects, data.step[0].name === "step" ? "step" : "trace"));
  const series = data.sides.flatMap(({ side, logged, traced }, n) => [
    { points: logged, shape: "line", colour: n ? "communication" : "compute", label: traced.length ? "" : side, side },
    { points: traced, shape: "big dots", colour: n ? "communication" : "compute", label: side, side },
  ]);
  const steps = series.flatMap(({ points }) => points.map(([step]) => step));
  const describe = ([step, ns], one) => `${one.side}, step ${step}: ${duration(ns)}`;
  const xRange = [smallest(steps) - 0.5, largest(steps) + 0.5];
  if (steps.length) find(".wide").append(chart({ title: "Step time, by step", legend: ["Lines are from the step log, and dots from windows."], series, xRange, formatX: count, formatY: duration, describe }));
});

section("averages", (find) => {
  const chosen = tableChooser(find("select"), "averages", data.averages);
  sortableTable(find, "averages", ["table"], () => [chosen(), CHANGE_COLUMNS], { rowClass: changeClass });
});
