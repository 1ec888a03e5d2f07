// A table that sorts and filters. A column is [field, heading, format], and the first holds the names.
const USUAL_ROWS = 15;
const MOST_ROWS = 500;
const LONG_NAME = 40;

// `current` gives the rows and the columns, and may depend on the `keys` of the address.
function sortableTable(find, view, keys, current, { rowClass = () => "", atFirst = USUAL_ROWS } = {}) {
  const [filterKey, sortKey, namesKey, allKey] = ["filter", "sort", "names", "all"].map((name) => `${view}_${name}`);
  const filter = bindSearch(find("input[type=search]"), view, filterKey);
  const wholeNames = bindCheckbox(find("input[type=checkbox]"), view, namesKey);
  const [table, more] = [find("table.sortable"), find(".more")];
  more.onclick = () => go(view, { [allKey]: state.has(allKey) ? null : 1 }, true);
  table.onclick = (event) => getSelection().isCollapsed && event.target.closest("tbody tr")?.classList.toggle("whole");

  watch(view, [...keys, filterKey, sortKey, namesKey, allKey], () => {
    const [{ rows, count: total, kept }, wanted] = current();
    const columns = wanted.filter(([field]) => rows.some((row) => row[field] != null));
    const [nameField, sort, words] = [columns[0][0], state.get(sortKey) ?? "", filter().toLowerCase()];
    const [sortField, descending] = [sort.replace(/^-/, ""), sort.startsWith("-")];
    const found = rows.filter((row) => row[nameField].toLowerCase().includes(words));
    if (columns.some(([field]) => field === sortField)) {
      const key = (row) => row[sortField] ?? -Infinity;
      found.sort((a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (descending ? -1 : 1));
    }

    function heading([field, label]) {
      const onclick = () => {
        go(view, { [sortKey]: ((field === sortField ? !descending : field !== nameField) ? "-" : "") + field });
        table.querySelector("th[aria-sort] button").focus();
      };
      const attributes = field === sortField ? { "aria-sort": descending ? "descending" : "ascending" } : {};
      return make("th", { scope: "col", attributes }, make("button", { onclick }, label));
    }

    const few = words ? USUAL_ROWS : atFirst;
    const shown = found.slice(0, state.has(allKey) ? MOST_ROWS : few);
    const name = (text) => text.split(KERNEL_NOISE).map((part, n) => (n % 2 ? make("span", { className: "noise" }, part) : part));
    const figures = (row) => columns.slice(1).map(([field, , format]) => make("td", {}, row[field] == null ? "" : format(row[field])));
    const cells = (row) => [make("td", {}, ...name(row[nameField])), ...figures(row)];
    const body = shown.map((row) => make("tr", { className: rowClass(row) }, ...cells(row)));
    table.replaceChildren(make("thead", {}, make("tr", {}, ...columns.map(heading))), make("tbody", {}, ...body));
    table.classList.toggle("whole", wholeNames());
    const hasLongNames = rows.some((row) => row[nameField].length > LONG_NAME || row[nameField].match(KERNEL_NOISE));
    table.classList.toggle("long-names", hasLongNames);
    find("input[type=checkbox]").parentElement.hidden = !hasLongNames;
    Object.assign(more, { hidden: found.length <= few, textContent: state.has(allKey) ? "Show fewer" : "Show more" });
    const rest = total > rows.length ? ` This page holds ${count(rows.length)}: ${kept}. --json has all.` : "";
    find(".counted").textContent = `${count(shown.length)} of ${count(total)} rows.${rest}`;
  });
}

// Binds a selector to one of several tables of averages.
function tableChooser(select, view, tables) {
  const chosen = bindSelect(select, view, "table", Object.keys(tables).map((name) => [name, name.replace("cuda_", "CUDA ")]));
  return () => tables[chosen()];
}
