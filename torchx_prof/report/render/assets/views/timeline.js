// The timeline's controls: which step and ranks, zooming and panning, and the chosen event.
const SHORTEST_VIEW_NS = 100;
const MOST_RANKS = 16;
const KIND_NAMES = { compute: "kernel", communication: "communication", copy: "copy or memset" };

function chosenRanks() {
  const given = (state.get("ranks") ?? "").split(",").filter((word) => /^\d{1,9}$/.test(word)).map(Number);
  return given.length ? [...new Set(given)].slice(0, MOST_RANKS) : data.focus;
}

// What the summary knows of a rank's step that has no events here.
function absentScene(rank, step) {
  const column = data.ranks.steps.findIndex(({ id }) => id === step.id);
  const figures = Object.entries(data.ranks.figures).flatMap(([name, rows]) => (rows[rank]?.[column] ? `${name} ${duration(rows[rank][column] * 1000)}` : []));
  const reason = rankRows.get(rank)?.reason;
  if (reason && !figures.length) return `${rankText(rank)} has no events in ${stepText(step)}: ${reason}.`;
  return `This page does not hold the events of ${rankText(rank)} in ${stepText(step)}; the command below gives them.${figures.length ? ` Its figures: ${figures.join(", ")}.` : ""}`;
}

section("timeline", (find) => {
  const { steps: held, names, ranks: heldRanks, opening, command } = data.timeline;
  const canvas = find("canvas");
  const steps = [...held, ...data.ranks.steps.filter(({ id }) => !held.some((step) => step.id === id))];
  steps.sort((a, b) => a.number - b.number);
  const wholeStep = { from: null, to: null };
  const options = steps.map((step) => [step.id, stepText(step) + (step.ranks ? (step.why ? ` (${step.why})` : "") : " (not on this page)")]);
  const stepId = bindSelect(find("select"), "timeline", "step", options, opening.step, wholeStep);
  const scenes = held.flatMap((step) => Object.values(step.ranks));
  const hasOnlyFine = scenes.every((scene) => scene.lanes.every((lane) => lane.fine || lane.label === "phase"));
  const withFine = bindCheckbox(find(".fine input"), "timeline", "operators", hasOnlyFine);
  find(".fine").hidden = !scenes.some((scene) => scene.lanes.some((lane) => lane.fine));
  const words = bindSearch(find("input[type=search]"), "timeline", "find");
  const view = { rows: [], length: 1, from: 0, to: 1, selected: null };
  let axis = { left: 0, length: 1 };
  const draw = () => (axis = drawTimeline(canvas, view));

  function showRankChoices(chosen) {
    const focused = document.activeElement.dataset.rank;
    const boxes = [...new Set([...heldRanks, ...chosen])].map((rank) => {
      const box = make("input", { type: "checkbox", checked: chosen.includes(rank), attributes: { "data-rank": rank } });
      box.onchange = () => {
        const next = box.checked ? [...chosen, rank] : chosen.filter((other) => other !== rank);
        if (next.length) go("timeline", { ranks: next.join(",") });
        else box.checked = true;
      };
      return make("label", {}, box, rankLabel(rank));
    });
    find(".choices").replaceChildren(...(boxes.length > 1 ? boxes : []));
    find(`[data-rank="${focused}"]`)?.focus();
  }

  watch("timeline", ["step", "ranks", "operators", "find"], () => {
    const [id, chosen, fine, text] = [stepId(), chosenRanks(), withFine(), words()];
    const step = steps.find((one) => one.id === id);
    const present = chosen.filter((rank) => step.ranks?.[rank]);
    const exact = names.some(([name]) => name === text);
    view.isFound = ({ name, kind }) => name === text || (text && !exact && kind !== "gap" && name.toLowerCase().includes(text.toLowerCase()));
    view.rows = present.flatMap((rank) => sceneRows(rank, step.ranks[rank], fine));
    view.length = largest([1, ...present.map((rank) => step.ranks[rank].start + step.ranks[rank].length)]);
    view.headings = {};
    const found = present.map((rank) => timeCovered(view.rows.filter((row) => row.rank === rank).flatMap((row) => row.events.filter(view.isFound))));
    present.forEach((rank, n) => {
      const amount = sum(found) ? [`${text}: ${duration(found[n])}`] : [];
      view.headings[rank] = [rankText(rank), ...rankTags(rankRows.get(rank)), ...amount].join(" \u00b7 ");
    });
    canvas.ariaLabel = `Timeline of ${stepText(step)}: ${present.map((rank) => view.headings[rank]).join("; ")}`;
    showRankChoices(chosen);
    select(null);
    find(".drawn").hidden = !present.length;
    const kinds = new Set(view.rows.flatMap((row) => [...new Set(row.events.map((event) => event.kind))]));
    const keys = Object.entries(KIND_NAMES).filter(([kind]) => kinds.has(kind));
    const phases = new Set(view.rows.filter((row) => row.lane === "phase").flatMap((row) => row.events.filter(({ kind }) => kind === "phase").map(({ name }) => name)));
    keys.unshift(...[...phases].map((name) => [`phase-${name}`, name]));
    find(".legend").replaceChildren(...keys.map((key) => swatch(...key)), sum(found) ? swatch("found", "found") : "");
    find(".absent").replaceChildren(...chosen.filter((rank) => !present.includes(rank)).map((rank) => make("p", {}, absentScene(rank, step))));
    const limits = present.flatMap((rank) => {
      const { coarse, dropped } = step.ranks[rank];
      return [coarse && `Rank ${rank} is drawn from its summary, without single events: ${coarse}.`, dropped && `On rank ${rank}, ${dropped}.`];
    });
    find(".notes").replaceChildren(...notesOf([present.length > 1 && `Ranks are aligned by ${step.basis}.`, ...limits].filter(Boolean)));
    find(".command").textContent = `${command} --ranks ${chosen.join(",")}${step.number === null ? "" : ` --steps ${step.number}`}`;
  });

  watch("timeline", ["step", "ranks", "operators", "find", "from", "to"], () => {
    [view.from, view.to] = within(parseInt(state.get("from")) || 0, parseInt(state.get("to")) || view.length);
    find(".span").textContent = (view.to - view.from < view.length ? `${duration(view.to - view.from)} of ` : "") + duration(view.length);
    draw();
  });

  function within(from, to) {
    const length = Math.round(Math.min(Math.max(to - from, SHORTEST_VIEW_NS), view.length));
    const start = Math.round(clamp(from, 0, view.length - length));
    return [start, start + length];
  }

  function show(start, end) {
    const [from, to] = within(start, end);
    go("timeline", to - from >= view.length ? wholeStep : { from, to }, true);
  }

  const timeAt = (clientX) => view.from + ((clientX - canvas.getBoundingClientRect().left - axis.left) / axis.length) * (view.to - view.from);
  const middle = ({ start, end }) => (Math.max(start, view.from) + Math.min(end, view.to)) / 2;
  const pan = (part) => show(view.from + part * (view.to - view.from), view.to + part * (view.to - view.from));
  const zoomTo = ({ start, end }) => show(start - (end - start) / 4, end + (end - start) / 4);

  function zoom(factor, centre = view.selected ? clamp(middle(view.selected.event), view.from, view.to) : (view.from + view.to) / 2) {
    const bounded = Math.max(factor, SHORTEST_VIEW_NS / (view.to - view.from));
    show(centre - (centre - view.from) * bounded, centre + (view.to - centre) * bounded);
  }

  function describe(hit) {
    if (!hit) return find(".readout").replaceChildren("Choose an event for its whole name and its times.");
    const { row, event } = hit;
    const length = event.end - event.start;
    const times = `${duration(length)}, from ${moment(event.start, Math.max(length / 100, 1))}`;
    const place = `rank ${row.rank}, ${row.lane}${event.stream == null ? "" : `, stream ${event.stream}`}`;
    find(".readout").replaceChildren(make("b", {}, times), ` \u00b7 ${place} \u00b7 `, make("code", {}, event.name));
  }

  function select(hit) {
    describe((view.selected = hit));
    if (hit && (hit.event.end <= view.from || hit.event.start >= view.to)) {
      const [half, edge] = [(view.to - view.from) / 2, hit.event.start >= view.to ? hit.event.start : hit.event.end];
      show(edge - half, edge + half);
    } else if (hit) draw();
  }

  function hitAt({ clientX, clientY }) {
    const [y, time] = [clientY - canvas.getBoundingClientRect().top, timeAt(clientX)];
    const row = view.rows.find((one) => one.y <= y && y < one.y + ROW_HEIGHT);
    if (!row || time < view.from) return null;
    // A kernel is often narrower than the pointer, and is then meant rather than the gap beside it.
    const reach = (3 * (view.to - view.from)) / axis.length;
    const near = [0, -reach, reach].map((offset) => eventNear(row.events, time + offset)).filter((one) => one.start - reach <= time && time <= one.end + reach);
    const event = near.find((one) => one.kind !== "gap") ?? near[0];
    return event ? { row, event } : null;
  }

  function step(rows, events) {
    const now = view.selected;
    const row = view.rows[now ? clamp(view.rows.indexOf(now.row) + rows, 0, view.rows.length - 1) : 0];
    const event = !now || rows ? eventNear(row.events, now ? middle(now.event) : view.from) : row.events[row.events.indexOf(now.event) + events];
    if (event) select({ row, event });
  }

  const keys = {
    ArrowLeft: () => step(0, -1),
    ArrowRight: () => step(0, 1),
    ArrowUp: () => step(-1, 0),
    ArrowDown: () => step(1, 0),
    Enter: () => view.selected && zoomTo(view.selected.event),
    a: () => pan(-0.2),
    d: () => pan(0.2),
    0: () => show(0, view.length),
  };
  keys["+"] = keys["="] = keys.w = () => zoom(0.5);
  keys["-"] = keys.s = () => zoom(2);
  canvas.onkeydown = (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  for (const button of find(".zoom").querySelectorAll("button")) button.onclick = keys[button.value];
  find("input[type=search]").onkeydown = ({ key }) => {
    if (key !== "Enter") return;
    const hits = view.rows.flatMap((row) => row.events.filter(view.isFound).map((event) => ({ row, event })));
    const next = hits[(hits.findIndex((hit) => hit.event === view.selected?.event) + 1) % hits.length];
    if (next) zoomTo(next.event), select(next);
  };

  const pointers = new Map();
  let dragged = 0;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    if (!pointers.size) dragged = 0;
    pointers.set(event.pointerId, event.clientX);
  };
  canvas.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return describe(hitAt(event) ?? view.selected);
    const [before, [, other] = []] = [pointers.get(event.pointerId), [...pointers].find(([id]) => id !== event.pointerId)];
    pointers.set(event.pointerId, event.clientX);
    dragged += Math.abs(event.clientX - before);
    if (other === undefined) pan((before - event.clientX) / axis.length);
    else zoom(Math.max(Math.abs(before - other), 20) / Math.max(Math.abs(event.clientX - other), 20), timeAt(other));
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointerleave = () => describe(view.selected);
  canvas.onclick = (event) => dragged < 5 && (select(hitAt(event)), draw());
  canvas.ondblclick = (event) => hitAt(event) && zoomTo(hitAt(event).event);
  // A plain wheel scrolls the page. A pinch on a trackpad arrives as a wheel with Ctrl.
  const onWheel = (event) => {
    const sideways = event.shiftKey ? event.deltaY || event.deltaX : Math.abs(event.deltaX) > Math.abs(event.deltaY) && event.deltaX;
    if (event.ctrlKey || event.metaKey) zoom(2 ** clamp(event.deltaY / 100, -1, 1), timeAt(event.clientX));
    else if (sideways) pan(sideways / axis.length);
    else return;
    event.preventDefault();
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
  // The ruler has no height, so drawing cannot set this off again.
  new ResizeObserver(draw).observe(find(".ruler"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
});
