// Draws the timeline's rows. The work depends on the number of events, and never on the width.
const [ROW_HEIGHT, HEADING_HEIGHT, LANE_LABEL_HEIGHT, AXIS_HEIGHT] = [19, 30, 15, 20];
const [GUTTER, NARROW, LEAST_WIDTH] = [144, 620, 40];
// Some browsers leave a larger canvas blank.
const [MOST_PIXELS, LONGEST_SIDE] = [16e6, 16e3];
const STRONG_KINDS = ["compute", "communication", "copy"];

// With as many digits as tell this time from one that is `precision` later.
function moment(ns, precision) {
  const [unit, length] = [["s", 1e9], ["ms", 1e6], ["us", 1e3], ["ns", 1]].find(([, one]) => Math.max(ns, precision) >= one) ?? ["ns", 1];
  return ns ? `${(ns / length).toFixed(clamp(Math.ceil(Math.log10(length / precision) - 1e-9), 0, Math.log10(length)))} ${unit}` : "0";
}

// Gives each row its `y`, and returns the height of all.
function layOut(rows, narrow) {
  let y = AXIS_HEIGHT;
  rows.forEach((row, n) => {
    row.opensRank = row.rank !== rows[n - 1]?.rank;
    y += (row.opensRank ? HEADING_HEIGHT : 0) + (row.first ? (narrow ? LANE_LABEL_HEIGHT : 3) : 0);
    row.y = y;
    y += ROW_HEIGHT;
  });
  return y + 2;
}

// Returns where the time axis begins and how long it is, in pixels.
function drawTimeline(canvas, { rows, from, to, headings, isFound, selected }) {
  const width = Math.max(canvas.parentElement.clientWidth, LEAST_WIDTH);
  const narrow = width < NARROW;
  const [left, height] = [narrow ? 0 : GUTTER, layOut(rows, narrow)];
  const scale = Math.min(devicePixelRatio, Math.sqrt(MOST_PIXELS / (width * height)), LONGEST_SIDE / height);
  Object.assign(canvas, { width: width * scale, height: height * scale });
  canvas.style.height = `${height}px`;
  const [pen, theme, colours] = [canvas.getContext("2d"), getComputedStyle(canvas), {}];
  const colour = (name) => (colours[name] ??= theme.getPropertyValue(`--${name}`).trim());
  const x = (time) => left + ((time - from) / (to - from)) * (width - left);
  pen.scale(scale, scale);
  pen.textBaseline = "middle";

  function write(text, px, py, room, ink, weight = 400) {
    Object.assign(pen, { fillStyle: colour(ink), font: `${weight} ${weight > 400 ? 13 : 11}px system-ui, sans-serif` });
    const short = text.slice(0, Math.max(room / 3, 0));
    const needed = pen.measureText(short).width;
    const fitting = short === text && needed <= room ? text : `${short.slice(0, Math.max((short.length * (room - 12)) / needed, 0))}\u2026`;
    if (fitting.length > 3 || fitting === text) pen.fillText(fitting, px, py, Math.max(room, 1));
  }

  function fill(name, px, py, length, tall, alpha = 1) {
    Object.assign(pen, { fillStyle: colour(name), globalAlpha: alpha });
    pen.fillRect(px, py, length, tall);
    pen.globalAlpha = 1;
  }

  function outline(event, row, ink) {
    const [start, end] = [Math.max(x(event.start), left), Math.min(x(event.end), width)];
    Object.assign(pen, { strokeStyle: colour(ink), lineWidth: 2 });
    if (end >= start) pen.strokeRect(start + 1, row.y + 1, Math.max(end - start - 3, 0.1), ROW_HEIGHT - 3);
  }

  function drawRow(row) {
    // Events narrower than a pixel share one, whose strength shows how much of it they fill.
    let thin = null;
    const flush = () => thin && fill(thin.colour, thin.x, row.y, 1, ROW_HEIGHT - 1, clamp(0.3 + thin.filled, 0, 1));
    for (let n = eventAfter(row.events, from - 1); row.events[n]?.start <= to; n++) {
      const event = row.events[n];
      const start = Math.max(x(event.start), left);
      const length = Math.min(x(event.end), width) - start;
      const own = event.kind === "phase" ? `phase-${event.name}` : event.kind;
      if (length < 1) {
        if (event.kind === "gap") continue;
        if (thin?.x !== Math.floor(start)) flush(), (thin = { x: Math.floor(start), filled: 0, colour: own });
        thin.filled += length;
        if (isFound(event)) Object.assign(thin, { colour: "alert", filled: 1 });
        continue;
      }
      const tall = (ROW_HEIGHT - 1) * (event.height ?? 1);
      fill(own, start, row.y + ROW_HEIGHT - 1 - tall, length - (length > 4), tall);
      if (length > 26 && tall > 14) {
        const name = event.name.replace(event.kind === "source" ? /^\S*\// : KERNEL_NOISE, "");
        const withLength = `${name}  ${duration(event.end - event.start)}`;
        const ink = event.kind === "gap" ? "quiet" : STRONG_KINDS.includes(event.kind) ? "card" : "ink";
        write(pen.measureText(withLength).width <= length - 8 ? withLength : name, start + 4, row.y + ROW_HEIGHT / 2, length - 8, ink);
      }
      if (isFound(event)) outline(event, row, "alert");
    }
    flush();
  }

  const times = ticks(from, to, Math.floor((width - left) / 100), 1);
  for (const time of times) {
    fill("line", x(time), 4, 1, height);
    if (width - x(time) > 44) write(moment(time, (times[1] ?? to) - times[0] || 1), x(time) + 4, 10, width - x(time) - 4, "quiet");
  }
  for (const row of rows) {
    if (row.opensRank) {
      const y = row.y - (narrow ? LANE_LABEL_HEIGHT : 3) - HEADING_HEIGHT;
      fill("card", 0, y + 4, width, HEADING_HEIGHT - 4);
      fill("line", 0, y + 4, width, 1);
      write(headings[row.rank], 0, y + 19, width, rankRows.get(row.rank)?.blame ? "alert" : "ink", 600);
    }
    if (row.first) write(row.lane, 0, narrow ? row.y - 6 : row.y + ROW_HEIGHT / 2, narrow ? width : GUTTER - 6, "quiet");
    drawRow(row);
  }
  if (selected) outline(selected.event, selected.row, "ink");
  return { left, length: width - left };
}
