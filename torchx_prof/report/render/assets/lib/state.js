// The view lives in the address, after the `#`. Controls only change the address, and views only follow it.
let state = new URLSearchParams(location.hash.slice(1));
const watchers = [];
let unwritten = null;

function watch(view, keys, draw) {
  watchers.push({ view, keys, draw, seen: null });
}

function refresh() {
  for (const watcher of watchers) {
    const now = JSON.stringify(watcher.keys.map((key) => state.get(key)));
    if (now !== watcher.seen) (watcher.seen = now), watcher.draw();
  }
}

function writeAddress(method) {
  clearTimeout(unwritten);
  unwritten = null;
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history[method](true, "", `#${String(state).replaceAll("%2C", ",")}`);
}

// `fleeting` changes, as from dragging or typing, make no entry for Back. Browsers limit how often they may come.
function go(view, changes, fleeting = false) {
  if (unwritten && !fleeting) writeAddress("replaceState");
  const before = String(state);
  for (const [key, value] of Object.entries({ view, ...changes })) {
    if (value === null || value === "") state.delete(key);
    else state.set(key, value);
  }
  if (fleeting) unwritten ??= setTimeout(writeAddress, 350, "replaceState");
  else if (String(state) !== before) writeAddress("pushState");
  refresh();
}

// Opens a view with these settings and no others.
function openView(view, settings) {
  const own = watchers.filter((watcher) => watcher.view === view).flatMap((watcher) => watcher.keys);
  const cleared = Object.keys(settings).length ? own.map((key) => [key, null]) : [];
  go(view, { ...Object.fromEntries(cleared), ...settings });
  showView();
}

function showView() {
  const element = document.getElementById(state.get("view"));
  if (!element?.matches("section, header")) return;
  element.scrollIntoView();
  element.focus({ preventScroll: true });
}

// Fills a selector, and returns a function that sets it from the address and gives its value.
function bindSelect(select, view, key, options, fallback = options[0][0], alsoSet = {}) {
  select.append(...options.map(([value, label]) => new Option(label, value)));
  select.onchange = () => go(view, { [key]: select.value, ...alsoSet });
  return () => (select.value = options.some(([value]) => value === state.get(key)) ? state.get(key) : fallback);
}

function bindSearch(input, view, key, alsoSet = {}) {
  input.oninput = () => go(view, { [key]: input.value, ...alsoSet }, true);
  return () => {
    const text = state.get(key) ?? "";
    if (input.value !== text) input.value = text;
    return text.trim();
  };
}

function bindCheckbox(input, view, key, fallback = false) {
  input.onchange = () => go(view, { [key]: +input.checked });
  return () => (input.checked = state.has(key) ? state.get(key) === "1" : fallback);
}

function start() {
  addEventListener("popstate", (event) => {
    clearTimeout(unwritten);
    unwritten = null;
    state = new URLSearchParams(location.hash.slice(1));
    refresh();
    // The browser itself scrolls back to an entry that it has seen.
    if (!event.state) showView();
  });
  addEventListener("click", (event) => {
    const address = event.target.closest("a")?.getAttribute("href");
    if (!address?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const { view, ...settings } = Object.fromEntries(new URLSearchParams(address.slice(1)));
    openView(view, settings);
  });
  refresh();
  showView();
}
