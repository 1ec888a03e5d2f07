// Each rank's figure in each step: all ranks as dots, and a page of them as a heat map.
const RANKS_AT_ONCE = 10;
const MOST_STEPS_WITH_TEXT = 16;
const rankRows = new Map(data.ranks.rows.map((row) => [row.rank, row]));
const rankText = (rank) => `rank ${rank}${rankRows.get(rank)?.host ? ` on ${rankRows.get(rank).host}` : ""}`;
const rankTags = (row = {}) => [row.stage === undefined ? null : `stage ${row.stage}`, row.blame, row.status].filter(Boolean);
const stepText = (step) => (step.number === null ? "whole trace" : `step ${step.id.replace(/\.\d+$/, " again")}`);

function rankLabel(rank) {
  const row = rankRows.get(rank) ?? {};
  const tags = rankTags(row).map((tag) => make("span", { className: tag === row.blame ? "tag blame" : "tag" }, tag));
  return make("span", { className: "rank" }, make("b", {}, `rank ${rank}`), " ", make("span", { className: "host" }, row.host), ...tags);
}

function openCell(rank, step) {
  if (!data.timeline) return;
  // Beside it goes a peer, and not the culprit, unless that is the only other one.
  const others = data.focus.filter((other) => other !== rank);
  const peer = others.find((other) => !rankRows.get(other)?.blame) ?? others[0];
  openView("timeline", { step: step.id, ranks: [rank, peer].filter((one) => one !== undefined).join(",") });
}

// A number finds that rank alone, `8-15` those ranks, and other text a host, a finding or a status.
function matchesRank(row, words) {
  const span = words.match(/^(?:ranks?\s*)?(\d+)(?:-(\d+))?$/);
  if (span) return row.rank >= span[1] && row.rank <= (span[2] ?? span[1]);
  return [row.host ?? "", ...rankTags(row)].some((text) => text.toLowerCase().includes(words));
}

function byOddness(rows, figure, steps) {
  const usual = steps.map((_, n) => median(Object.values(figure).map((cells) => cells[n]).filter((us) => us !== null)));
  const distance = (row) => largest([0, ...(figure[row.rank] ?? []).map((us, n) => (us === null || steps[n].leftOut ? 0 : Math.abs(us - usual[n])))]);
  const urgency = (row) => (row.blame ? 2 : row.status === "not profiled" ? -1 : row.status ? 1 : 0);
  const rated = rows.map((row) => ({ row, urgency: urgency(row), distance: distance(row) }));
  return rated.sort((a, b) => b.urgency - a.urgency || b.distance - a.distance).map(({ row }) => row);
}

function rankDots(name, figure, steps, found) {
  const pointsOf = (rows) => rows.flatMap(({ rank }) => (figure[rank] ?? []).flatMap((us, n) => (us === null || steps[n].leftOut ? [] : [[rank, us * 1000, steps[n]]])));
  const rows = data.ranks.rows.filter((row) => figure[row.rank]);
  const blamed = pointsOf(rows.filter((row) => row.blame));
  const worst = blamed.reduce((most, point) => (!most || point[1] > most[1] ? point : most), null);
  const [first, last] = [rows[0].rank, rows.at(-1).rank];
  return chart({
    title: `${name[0].toUpperCase()}${name.slice(1)}, by rank`,
    series: [
      { points: pointsOf(rows.filter((row) => !row.blame)), shape: "dots", colour: "compute", label: "a rank in one step" },
      { points: pointsOf(found), shape: "big dots", colour: "communication", label: "found" },
      { points: blamed, shape: "big dots", colour: "alert", label: "named by a finding" },
    ],
    xRange: [first - (last - first) / 100, last + (last - first) / 100],
    formatX: String,
    formatY: duration,
    labels: worst ? [[worst[0], worst[1], `rank ${worst[0]}`]] : [],
    describe: ([rank, ns, step]) => `${rankText(rank)}, ${stepText(step)}: ${duration(ns)}`,
    onOpen: ([rank, , step]) => openCell(rank, step),
  });
}

function heatMap(table, readout, rows, figure, steps) {
  // A distorted step would use up the whole scale. A narrow scale would make noise look like a pattern.
  const steady = Object.values(figure).flatMap((cells) => cells.filter((us, n) => us !== null && !steps[n].leftOut));
  const high = largest([1, ...steady]);
  const low = smallest([0.8 * high, ...steady]);
  const withText = steps.length <= MOST_STEPS_WITH_TEXT;
  const every = withText ? 1 : Math.ceil(steps.length / 12);

  function cell(row, step, us) {
    const heat = step.leftOut || us === null ? 0 : clamp((us - low) / (high - low), 0, 1);
    const value = us === null ? "no data" : duration(us * 1000);
    const text = `${rankText(row.rank)}, ${stepText(step)}: ${value}${step.leftOut ? " (distorted by the profiler, and left out)" : ""}`;
    const className = step.leftOut || us === null ? "cell hatched" : heat > 0.6 ? "cell hot" : "cell";
    const element = make("td", { className, tabIndex: -1, attributes: { "aria-label": text } }, withText && value);
    element.style.setProperty("--heat", share(heat > 0.6 ? 0.5 + heat / 2 : heat * 0.75));
    element.onpointerenter = element.onfocus = () => (readout.textContent = text);
    element.onclick = () => openCell(row.rank, step);
    return element;
  }

  const headings = steps.flatMap((step, n) => (n % every ? [] : make("th", { scope: "col", colSpan: Math.min(every, steps.length - n) }, withText ? stepText(step) : step.id)));
  const body = rows.map((row) => {
    const cells = figure[row.rank]?.map((us, n) => cell(row, steps[n], us));
    const why = make("td", { className: "why", colSpan: Math.max(steps.length, 1) }, row.reason ?? "It recorded no window.");
    return make("tr", {}, make("th", { scope: "row" }, rankLabel(row.rank)), ...(cells ?? [why]));
  });
  table.classList.toggle("dense", !withText);
  table.replaceChildren(make("thead", {}, make("tr", {}, make("td"), ...headings)), make("tbody", {}, ...body));
  // One stop for Tab, however many cells there are.
  table.querySelector(".cell")?.setAttribute("tabindex", 0);
  const ramp = make("span", {}, duration(low * 1000), make("i", { className: "ramp" }), duration(high * 1000));
  return steady.length ? [ramp, steps.some((step) => step.leftOut) ? swatch("hatched", "distorted by the profiler, and left out") : ""] : [];
}

function moveInGrid(event) {
  const grid = [...event.currentTarget.querySelectorAll("tr")].map((row) => [...row.querySelectorAll(".cell")]).filter((row) => row.length);
  const row = grid.findIndex((cells) => cells.includes(event.target));
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (event.key === "Enter") event.target.click();
  if (!move || row < 0 || event.altKey) return;
  event.preventDefault();
  const next = grid[row + move[0]]?.[grid[row].indexOf(event.target) + move[1]];
  if (next) (event.target.tabIndex = -1), (next.tabIndex = 0), next.focus();
}

section("ranks", (find) => {
  const { rows, steps, figures, notes, count: total, traced } = data.ranks;
  const names = Object.keys(figures);
  const many = rows.length > RANKS_AT_ONCE;
  const figureName = names.length ? bindSelect(find(".figure"), "ranks", "figure", names.map((name) => [name, name])) : () => "";
  const order = bindSelect(find(".order"), "ranks", "order", [["unusual", "most unusual first"], ["rank", "by rank"]], "unusual", { page: null });
  const search = bindSearch(find("input"), "ranks", "search", { page: null });
  find(".figure").hidden = !names.length;
  find(".order").hidden = find("input").hidden = !many;
  find("table").onkeydown = moveInGrid;
  const untraced = traced < total && traced ? [`${count(traced)} of ${count(total)} ranks have a trace.`] : [];
  find(".notes").append(...notesOf([...untraced, ...notes]));

  watch("ranks", ["figure", "order", "search", "page"], () => {
    const [name, words] = [figureName(), search().toLowerCase()];
    const figure = figures[name] ?? {};
    const found = rows.filter((row) => matchesRank(row, words));
    const sorted = many && order() === "unusual" ? byOddness(found, figure, steps) : found;
    const pages = Math.max(Math.ceil(found.length / RANKS_AT_ONCE), 1);
    const page = clamp(parseInt(state.get("page")) || 1, 1, pages);
    const first = (page - 1) * RANKS_AT_ONCE;
    const shown = sorted.slice(first, first + RANKS_AT_ONCE);
    find(".overview").replaceChildren(Object.keys(figure).length > RANKS_AT_ONCE ? rankDots(name, figure, steps, words ? found : []) : "");
    find(".scale").replaceChildren(...heatMap(find("table"), find(".scroll + .readout"), shown, figure, steps));
    find(".scroll + .readout").textContent = data.timeline ? "Choose a cell to open it in the timeline." : "";
    find(".meaning").hidden = name !== "own work";
    find(".pager").hidden = !many;
    find(".pager span").textContent = found.length
      ? `${count(first + 1)} to ${count(first + shown.length)} of ${count(found.length)}`
      : "No rank on this page matches.";
    for (const [button, target] of [[find(".previous"), page - 1], [find(".next"), page + 1]]) {
      // A disabled button would drop the keyboard's focus.
      button.ariaDisabled = target < 1 || target > pages;
      button.onclick = () => go("ranks", { page: clamp(target, 1, pages) }, true);
    }
  });
});
