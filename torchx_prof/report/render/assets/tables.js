// Sortable tables. A column is [field, heading, format].
const VISIBLE_ROWS = 300;
const count = (value) => value.toLocaleString("en");

function showTable(find, { rows, count: total }, wanted) {
  const columns = wanted.filter(([field]) => rows.some((row) => row[field] != null));
  const nameField = columns[0][0];
  let [sortField, descending] = [null, false];

  function heading([field, label]) {
    const onclick = () => {
      [sortField, descending] = [field, field === sortField ? !descending : field !== nameField];
      draw();
      find("th[aria-sort] button").focus();
    };
    const cell = make("th", {}, make("button", { onclick }, label));
    if (field === sortField) cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
    return cell;
  }

  function draw() {
    const filter = find("input").value.toLowerCase();
    const found = rows.filter((row) => row[nameField].toLowerCase().includes(filter));
    const key = (row) => row[sortField] ?? -Infinity;
    if (sortField) found.sort((a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (descending ? -1 : 1));
    const body = found.slice(0, VISIBLE_ROWS).map((row) => {
      const cells = columns.map(([field, , format]) => make("td", {}, row[field] == null ? "" : format(row[field])));
      cells[0].title = row[nameField];
      return make("tr", {}, ...cells);
    });
    find("table").replaceChildren(make("thead", {}, make("tr", {}, ...columns.map(heading))), make("tbody", {}, ...body));
    const rest = total > rows.length ? ` This page holds ${count(rows.length)}; --json has all.` : "";
    find(".legend").textContent = `${count(body.length)} of ${count(total)} rows.${rest}`;
  }

  find("input").oninput = draw;
  draw();
}

if (Object.keys(data.averages).length) {
  const find = reveal("averages");
  const names = Object.keys(data.averages);
  const times = { per_step: "per step", total: "total", self: "self", gpu: "on GPU", mean: "mean", min: "min", max: "max" };
  const columns = [["name", "name", String], ["count", "count", count]];
  columns.push(...Object.entries(times).map(([field, label]) => [`${field}_ns`, label, duration]));
  if (data.ranks.filter((rank) => rank.parts).length > 1) {
    columns.push(["min_rank_ns", "lowest rank", duration], ["max_rank_ns", "highest rank", duration], ["max_rank", "which", String]);
  }
  const labels = names.map((name) => name.replace("cuda_", "CUDA "));
  offer(find("select"), labels, 0, (n) => showTable(find, data.averages[names[n]], columns));
}

if (data.tensors.count) {
  const figure = (value) => (Number.isInteger(value) ? count(value) : value.toPrecision(4));
  const named = [["layer", "layer", String], ["tensor", "tensor", String], ["step", "step", String]];
  const statistics = Object.keys(data.tensors.rows[0]).filter((field) => !named.some(([name]) => name === field));
  showTable(reveal("tensors"), data.tensors, [...named, ...statistics.map((field) => [field, field, figure])]);
}
