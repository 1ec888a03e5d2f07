// The three views with a row per rank: the heat map, the breakdown and one step's timeline.
const TIMELINE_RANKS = 6;

function drawHeatMap(canvas, legend, figure) {
  const { steps, distorted } = data.heat;
  const ranks = data.ranks;
  const [left, top] = [52, 18];
  const width = canvas.parentElement.clientWidth - 16;
  const cellWidth = (width - left) / steps.length;
  const cellHeight = Math.max(1, Math.min(26, Math.floor(400 / ranks.length)));
  const height = top + cellHeight * ranks.length;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });

  const theme = getComputedStyle(canvas);
  const colour = (name) => theme.getPropertyValue(`--${name}`).trim();
  const [cold, hot] = ["cold", "hot"].map((name) => colour(name).split(" ").map(Number));
  // A distorted step would use up the whole scale. A narrow scale would make noise look like a pattern.
  const steady = Object.values(figure).flatMap((row) => row.filter((us, n) => us !== null && !distorted[n]));
  const high = largest(steady);
  const low = steady.reduce((least, us) => Math.min(least, us), 0.8 * high);
  const seam = cellWidth > 6 && cellHeight > 6 ? 1 : 0;
  let lastLabel = -Infinity;
  ranks.forEach((rank, row) => {
    const y = top + row * cellHeight;
    if (rank.late || y - lastLabel >= 14) {
      Object.assign(pen, { fillStyle: colour(rank.late ? "alert" : "quiet"), textAlign: "right" });
      if (rank.late) pen.clearRect(0, y + cellHeight / 2 - 7, left, 14);
      pen.fillText(cellHeight > 6 ? `rank ${rank.rank}` : rank.rank, left - 6, y + cellHeight / 2);
      lastLabel = y;
    }
    figure[rank.rank]?.forEach((us, column) => {
      if (us === null && !distorted[column]) return;
      const heat = Math.max(0, Math.min(1, (us - low) / (high - low || 1)));
      const x = left + column * cellWidth;
      pen.fillStyle = distorted[column] ? colour("idle") : `rgb(${cold.map((c, n) => Math.round(c + (hot[n] - c) * heat))})`;
      pen.fillRect(x, y, Math.max(1, cellWidth - seam), cellHeight - seam);
      if (us === null || cellWidth < 56 || cellHeight < 16) return;
      Object.assign(pen, { fillStyle: colour(heat > 0.55 && !distorted[column] ? "card" : "ink"), textAlign: "center" });
      pen.fillText(duration(us * 1000), x + cellWidth / 2, y + cellHeight / 2);
    });
  });
  Object.assign(pen, { fillStyle: colour("quiet"), textAlign: "center" });
  for (let n = 0; n < steps.length; n += Math.ceil(40 / cellWidth)) {
    pen.fillText(cellWidth > 56 ? `step ${steps[n]}` : steps[n], left + (n + 0.5) * cellWidth, 8);
  }
  withTip(canvas, (x, y) => {
    const [rank, column] = [ranks[Math.floor((y - top) / cellHeight)], Math.floor((x - left) / cellWidth)];
    if (!rank || column < 0 || column >= steps.length) return null;
    const us = figure[rank.rank]?.[column] ?? null;
    return `${rankLabel(rank)}, step ${steps[column]}: ${us === null ? "no data" : duration(us * 1000)}`;
  });
  legend.replaceChildren(
    make("span", {}, duration(low * 1000), make("i", { className: "ramp" }), duration(high * 1000)),
    distorted.includes(true) ? swatch("idle", "left out") : "",
  );
}

function showHeatMap() {
  const find = reveal("heat");
  const labels = Object.keys(data.heat.figures);
  const first = data.ranks.some((rank) => rank.late) ? labels.findIndex((label) => label.startsWith("waiting")) : 0;
  offer(find("select"), labels, first, (n) => drawHeatMap(find("canvas"), find(".legend"), data.heat.figures[labels[n]]));
  const firstLate = data.ranks.findIndex((rank) => rank.late);
  find(".scroll").scrollTop = (firstLate / data.ranks.length) * find("canvas").clientHeight - 200;
  addEventListener("resize", find("select").onchange);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", find("select").onchange);
}

function showBreakdown() {
  const find = reveal("breakdown");
  const lengthOf = (rank) => (data.hasGpu ? rank.parts.reduce((sum, ns) => sum + ns) : rank.step);
  const longest = largest(data.ranks.filter((rank) => rank.parts).map(lengthOf));
  const segment = (colour, label, ns, whole) =>
    withTip(
      make("span", { style: { width: share(ns, longest), background: `var(--${colour})` } }),
      () => `${label}: ${duration(ns)} (${Math.round((100 * ns) / whole)}%)`,
    );
  const lateFirst = data.ranks.length > 16 ? [...data.ranks].sort((a, b) => b.late - a.late) : data.ranks;
  for (const rank of lateFirst) {
    const label = make("button", { className: rank.late ? "late" : "", title: "Add to the timeline" }, rankLabel(rank));
    label.onclick = () => addToTimeline(rank.rank);
    const row = find(".rows").appendChild(make("div", { className: "row" }, label));
    if (!rank.parts) {
      row.append(make("span", { className: "quiet" }, rank.status.replace("_", " ")));
      continue;
    }
    const segments = data.hasGpu
      ? Object.entries(PARTS).map((part, n) => segment(...part, rank.parts[n], rank.step))
      : [segment("compute", "step", rank.step, rank.step)];
    row.append(make("div", { className: "track bar" }, ...segments), make("span", { className: "figure" }, duration(rank.step)));
  }
  find(".legend").append(...partSwatches(), data.heat ? "Medians per step." : "Whole traces.");
}

const onTimeline = new Set();

function addToTimeline(rank) {
  if (!data.timeline) return;
  onTimeline.add(rank);
  const shown = data.timeline.ranks.filter((entry) => onTimeline.has(entry.rank));
  const length = largest(shown.map((entry) => entry.start + entry.duration));
  const axis = make("div", { className: "row" }, make("span"), make("div", { className: "track" }, timeAxis(length)));
  reveal("timeline")(".rows").replaceChildren(...shown.map((entry) => timelineRow(entry, length)), axis);
}

function timelineRow({ rank, start, duration: stepLength, sketch }, length) {
  const kinds = Object.entries(sketch.busy);
  const depth = largest(sketch.ranges.map((range) => range[3] + 1));
  const track = make("div", { className: "track", style: { height: `${18 * depth + (kinds.length ? 22 : 0)}px` } });
  for (const [name, offset, ns, level] of sketch.ranges) {
    const style = { left: share(start + offset, length), width: share(ns, length), top: `${18 * level}px` };
    track.append(withTip(make("span", { className: "range", style }, name), () => `${name}: ${duration(ns)}`));
  }
  if (kinds.length) {
    const filled = Array.from(kinds[0][1], () => 0);
    const bars = kinds.map(([kind, digits]) => {
      const d = Array.from(digits, (digit, x) => (+digit ? `M${x} ${9 - (filled[x] += +digit)}h1v${digit}h-1z` : ""));
      return makeSvg("path", { d: d.join(""), fill: `var(--${kind})` });
    });
    const lane = makeSvg("svg", { viewBox: `0 0 ${filled.length} 9`, preserveAspectRatio: "none" }, ...bars);
    Object.assign(lane.style, { left: share(start, length), width: share(stepLength, length) });
    track.append(lane);
  }
  const label = make("span", { className: rankNamed.get(rank).late ? "late" : "" }, rankLabel(rankNamed.get(rank)));
  return make("div", { className: "row" }, label, track);
}

function showTimeline() {
  const { step, basis, ranks } = data.timeline;
  const find = reveal("timeline");
  find("h2").textContent = step === null ? "Timeline" : `Step ${step}`;
  const late = ranks.filter((entry) => rankNamed.get(entry.rank).late).slice(0, TIMELINE_RANKS / 2);
  for (const entry of [...late, ...ranks]) if (onTimeline.size < TIMELINE_RANKS) addToTimeline(entry.rank);
  find(".legend").append(
    swatch("range", "range on the host"),
    ...partSwatches(),
    ranks.length > 1 ? `Ranks are aligned by ${basis}. ` : "",
    ranks.length > TIMELINE_RANKS ? "Click a rank in the breakdown to add it." : "",
  );
}

if (data.ranks.some((rank) => rank.parts)) showBreakdown();
if (data.timeline && (data.hasGpu || data.timeline.ranks.some((entry) => entry.sketch.ranges.length))) showTimeline();
if (data.heat) showHeatMap();
