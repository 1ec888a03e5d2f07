// Phases, memory and the tables.
section("phases", (find) =>
  watch("phases", ["ranks"], () => {
    const several = data.ranks.traced > 1;
    const own = chosenRanks().filter((rank) => several && rankRows.has(rank));
    const job = { ...data.job, label: () => several && make("b", {}, "All ranks") };
    const subjects = [job, ...own.map((rank) => ({ ...rankRows.get(rank), label: () => rankLabel(rank) }))];
    find(".columns").replaceChildren(...timeBars(subjects, data.ranks.steps[0]?.number === null ? "trace" : "step"));
  }),
);

section("memory", (find) => {
  const bytes = (points) => ({ formatY: size, yUnit: 1024 ** Math.floor(Math.log2(largest([1, ...points.map((point) => point[1])])) / 10) });
  const charts = data.memory.map(({ label, lines }) => {
    const points = lines.flatMap(([, own]) => own);
    const colourOf = (rank, n) => (rankRows.get(rank)?.blame && !n ? "alert" : ["compute", "communication", "copy"][n]);
    return chart({
      title: `Memory ${label}, by step`,
      series: lines.map(([rank, own], n) => ({ points: own, shape: "line", colour: colourOf(rank, n), label: `rank ${rank}` })),
      xRange: [smallest(points.map(([step]) => step)), largest(points.map(([step]) => step))],
      formatX: count,
      ...bytes(points),
      describe: ([step, value], line) => `${line.label}, step ${step}: ${size(value)}`,
    });
  });
  const [field, label] = data.ranks.rows.some((row) => row.allocated) ? ["allocated", "allocated"] : ["resident", "resident on the host"];
  const peaks = data.ranks.rows.filter((row) => row[field]).map((row) => [row.rank, row[field]]);
  if (peaks.length > 2) {
    const series = [{ points: peaks, shape: peaks.length > 64 ? "dots" : "big dots", colour: "compute" }];
    const describe = ([rank, value]) => `${rankText(rank)}: ${size(value)}`;
    const xRange = [peaks[0][0] - 0.5, peaks.at(-1)[0] + 0.5];
    charts.push(chart({ title: `Peak ${label}, by rank`, series, xRange, formatX: String, ...bytes(peaks), describe }));
  }
  find(".columns").append(...charts);
});

section("collectives", (find) => {
  const columns = [["name", "collective and group", String], ["ratio", "against its equals", (ratio) => `${ratio.toFixed(2)}\u00d7`]];
  columns.push(["bytes", "size", size], ["count", "calls", count], ["transfer_ns", "transfer", duration], ["wait_ns", "wait", duration]);
  columns.push(["bus_gbps", "bus GB/s", (gbps) => String(+gbps.toPrecision(3))]);
  if (data.groups) sortableTable(find, "collectives", [], () => [data.groups, columns], { atFirst: 5 });
});

section("averages", (find) => {
  const times = { per_step: "per step", total: "total", self: "self", gpu: "on GPU", mean: "mean", min: "min", max: "max" };
  const columns = [["name", "name", String], ...Object.entries(times).map(([field, label]) => [`${field}_ns`, label, duration])];
  columns.splice(2, 0, ["count", "count", count]);
  if (data.ranks.traced > 1) {
    columns.push(["min_rank_ns", "lowest rank", duration], ["max_rank_ns", "highest rank", duration], ["max_rank", "on rank", String]);
  }
  const chosen = tableChooser(find("select"), "averages", data.averages);
  sortableTable(find, "averages", ["table"], () => [chosen(), columns]);
});

section("tensors", (find) => {
  const figure = (value) => (Number.isInteger(value) ? count(value) : value.toPrecision(4));
  const named = [["layer", "layer", String], ["tensor", "tensor", String], ["step", "step", String]];
  const statistics = Object.keys(data.tensors.rows[0]).filter((field) => !named.some(([name]) => name === field));
  statistics.sort((a, b) => (b === "non_finite") - (a === "non_finite"));
  const columns = [...named, ...statistics.map((field) => [field, field, figure])];
  sortableTable(find, "tensors", [], () => [data.tensors, columns], { rowClass: (row) => (row.non_finite ? "problem" : "") });
});
