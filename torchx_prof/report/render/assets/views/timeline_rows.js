// Turns the stored lanes of one step into rows of events that do not overlap. Times are from the earliest rank's start.
const MOST_LEVELS = 10;
const SKETCH_KINDS = { compute: "compute", exposed_comm: "communication", exposed_memory: "copy" };

function laneRows(lane, scene) {
  const rows = [];
  let start = scene.start;
  lane.start.forEach((delay, n) => {
    start += delay;
    const [name, kind, stream] = data.timeline.names[lane.name[n]];
    const event = { start, end: start + lane.length[n], name, kind, stream };
    const row = rows.find((events) => events.at(-1).end <= start);
    if (row) row.push(event);
    else rows.push([event]);
  });
  if (lane.gap) rows[0] = [...rows[0], ...gapsBetween(rows.flat(), lane.gap, scene)].sort((a, b) => a.start - b.start || a.end - b.end);
  return rows;
}

function gapsBetween(events, name, scene) {
  const [gaps, end] = [[], scene.start + scene.length];
  let covered = scene.start;
  for (const event of [...events.sort((a, b) => a.start - b.start), { start: end, end }]) {
    if (event.start > covered) gaps.push({ start: covered, end: event.start, name, kind: "gap" });
    covered = Math.max(covered, event.end);
  }
  return gaps;
}

// A summary knows only how much of each slice of the step the GPU was busy.
function sketchRow({ busy, start, length }) {
  const kinds = Object.entries(busy);
  const slices = kinds[0][1].length;
  const row = [];
  for (let n = 0; n < slices; n++) {
    const ninths = kinds.map(([, digits]) => +digits[n]);
    const kind = sum(ninths) ? SKETCH_KINDS[kinds[ninths.indexOf(largest(ninths))][0]] : "gap";
    const name = kind === "gap" ? "idle" : sum(ninths) === 9 ? kind : `${kind}, up to ${percent(sum(ninths), 9)} busy`;
    const end = start + ((n + 1) * length) / slices;
    if (row.at(-1)?.name === name) row.at(-1).end = end;
    else row.push({ start: start + (n * length) / slices, end, name, kind, height: sum(ninths) / 9 || 1 });
  }
  return row;
}

// Each row has its `rank`, its `lane`, whether it is that lane's `first`, and its `events`.
function sceneRows(rank, scene, withFine) {
  const rows = scene.lanes
    .filter((lane) => withFine || !lane.fine)
    .flatMap((lane) => {
      const levels = (lane.rows ??= laneRows(lane, scene));
      const label = levels.length > MOST_LEVELS ? `${lane.label} (${MOST_LEVELS} of ${levels.length} levels)` : lane.label;
      return levels.slice(0, MOST_LEVELS).map((events, n) => ({ rank, lane: label, first: !n, events }));
    });
  if (scene.busy) rows.push({ rank, lane: "GPU, coarse", first: true, events: sketchRow(scene) });
  const whole = { start: scene.start, end: scene.start + scene.length, name: "nothing is recorded in this step", kind: "gap" };
  return rows.length ? rows : [{ rank, lane: "", first: true, events: [whole] }];
}

// The index of the first event that ends after `time`.
function eventAfter(events, time) {
  let [low, high] = [0, events.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (events[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

function eventNear(events, time) {
  const index = eventAfter(events, time);
  const [before, after] = [events[index - 1], events[index]];
  return !after || (before && time - before.end < after.start - time) ? before : after;
}

function timeCovered(events) {
  let [total, covered] = [0, 0];
  for (const { start, end } of [...events].sort((a, b) => a.start - b.start)) {
    total += Math.max(end - Math.max(start, covered), 0);
    covered = Math.max(covered, end);
  }
  return total;
}
