// GPU metrics over time. Each chart has one unit, and a line is [column, label, colour].
const METRIC_CHARTS = [
  {
    title: "Activity",
    unit: "%",
    lines: [["gpu_util_pct", "busy", "quiet"], ["sm_active_pct", "SMs", "compute"], ["tensor_active_pct", "tensor cores", "communication"], ["dram_active_pct", "DRAM", "copy"]],
  },
  { title: "NVLink", unit: "%", lines: [["nvlink_rx_pct", "in", "compute"], ["nvlink_tx_pct", "out", "communication"]] },
  { title: "NVLink", unit: " GB/s", lines: [["nvlink_rx_gbps", "in", "compute"], ["nvlink_tx_gbps", "out", "communication"]] },
  { title: "Clock", unit: " MHz", lines: [["sm_clock_mhz", "mean", "compute"]] },
  { title: "Power", unit: " W", lines: [["power_w", "mean", "compute"]] },
  { title: "Memory in use", unit: " GiB", scale: 2 ** 30, lines: [["memory_used_bytes", "mean", "compute"]] },
];
const MOST_STEP_LABELS = 6;
const withUnit = (unit, scale = 1) => (value) => `${+(value / scale).toFixed(value / scale < 100 ? 1 : 0)}${unit}`;

function metricChart({ title, unit, scale, lines: wanted }, { series, means, length, steps }) {
  const lines = wanted.filter(([column]) => series[column]);
  if (!lines.length) return "";
  const [format, slices] = [withUnit(unit, scale), series[lines[0][0]].length];
  const edge = (n) => (n * length) / slices;
  const gaps = [];
  for (let n = 0; n < slices; n++) {
    if (lines.some(([column]) => series[column][n] !== null)) continue;
    if (gaps.at(-1)?.to === edge(n)) gaps.at(-1).to = edge(n + 1);
    else gaps.push({ from: edge(n), to: edge(n + 1), colour: "hatched" });
  }
  const every = Math.ceil(steps.length / MOST_STEP_LABELS);
  const stepAt = (time) => steps.find(([, from, to]) => from <= time && time < to);
  return chart({
    title,
    series: lines.map(([column, label, colour]) => ({
      points: series[column].flatMap((value, n) => (value === null ? [] : [[edge(n), value, edge(n + 1)]])),
      shape: "slices",
      colour,
      label: `${label} ${format(means[column])}`,
      name: label === "mean" ? title.toLowerCase() : label,
    })),
    legend: gaps.length ? [swatch("hatched", "no samples")] : [],
    xRange: [0, length],
    formatX: duration,
    formatY: format,
    yUnit: scale,
    top: unit === "%" ? 100 : undefined,
    bands: gaps,
    marks: [
      ...steps.map(([number, from], n) => [from, n % every ? "" : String(number)]),
      ...steps.slice(-1).flatMap(([, , to]) => (to < length ? [[to, ""]] : [])),
    ],
    describe: ([from, value, to], line) => `${duration(from)}${stepAt((from + to) / 2) ? `, step ${stepAt((from + to) / 2)[0]}` : ""}: ${line.name} ${format(value)}`,
  });
}

section("metrics", (find) => {
  const { series, opening, rows, count: total, notes } = data.metrics;
  const chosen = bindSelect(find("select"), "metrics", "gpu", series.map(({ label }) => [label, label]), opening, { gpu_of: null });
  watch("metrics", ["gpu", "gpu_of"], () => {
    const label = chosen();
    const gpu = series.find((one) => one.users.includes(parseInt(state.get("gpu_of")))) ?? series.find((one) => one.label === label);
    find("select").value = gpu.label;
    find(".columns").replaceChildren(...METRIC_CHARTS.map((one) => metricChart(one, gpu)));
    find(".source").textContent = `From ${gpu.source}. The figures beside the titles are means.${gpu.steps.length ? " Dashed lines divide the steps, whose numbers stand above." : " No recorded step lies in this time."}`;
  });
  find(".notes").append(...notesOf(notes));
  const shares = { gpu_util_pct: "busy", sm_active_pct: "SMs", tensor_active_pct: "tensor cores", dram_active_pct: "DRAM", throttled_pct: "throttled" };
  const columns = [["name", "GPU", String], ...Object.entries(shares).map((column) => [...column, withUnit("%")])];
  columns.push(["sm_clock_mhz", "clock", withUnit(" MHz")], ["power_w", "power", withUnit(" W")]);
  if (total > 1) sortableTable(find, "metrics", [], () => [{ rows, count: total, kept: "named and unusual ones first" }, columns], { atFirst: 5 });
});
