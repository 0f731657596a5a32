// Tables that sort, can be searched, and say when they are cut short.

const MOST_ROWS = 200;
const sorting = new Map();
const searches = new Map();

/** `read` gives a row's value, by which it sorts, and `show` its cell. A narrow screen leaves a minor column out. */
const column = (heading, read, show, { minor = false, wide = false } = {}) => ({ heading, read, show, kind: `${minor ? ".minor" : ""}${wide ? ".wide" : ""}` });
const minor = (heading, read, show, more) => column(heading, read, show, { minor: true, ...more });

function sorted(id, columns, rows) {
  const { heading, direction } = sorting.get(id) ?? {};
  const read = columns.find((each) => each.heading === heading)?.read;
  if (!read) return rows;
  const compare = (one, other) => (typeof one === "string" ? one.localeCompare(other, undefined, { numeric: true }) : one - other);
  // What has no value comes last either way.
  return rows.toSorted((a, b) => (read(a) == null) - (read(b) == null) || (read(a) == null ? 0 : direction * compare(read(a), read(b))));
}

/** `total` is how many rows there are, where that is more than were given, and `hint` how to reach the others. */
function table(id, columns, rows, { total = rows.length, hint = "", key = columns[0].read } = {}) {
  const order = sorting.get(id);
  const shown = sorted(id, columns, rows).slice(0, MOST_ROWS);
  const head = ({ heading, read, kind }) => el(`th${kind}`,
    { "data-key": heading, "aria-sort": order?.heading === heading ? (order.direction > 0 ? "ascending" : "descending") : null },
    el("button", { type: "button", "data-sort": id, "data-first": rows.some((row) => typeof read(row) === "string") ? 1 : -1 }, heading));
  const line = (row) => el("tr", { "data-key": key(row) }, columns.map(({ read, show, kind }) => el(`td${kind}`, show(read(row), row))));
  return [
    el(".scroll", { "data-key": id }, el("table", el("thead", el("tr", columns.map(head))), el("tbody", shown.map(line)))),
    cutShort(shown.length, total, hint),
  ];
}

const cutShort = (shown, total, hint = "") => shown < total && foot(`Showing ${number(shown)} of ${number(total)}. `, hint);

function sortBy({ dataset: { sort: id, first }, textContent: heading }) {
  const order = sorting.get(id);
  sorting.set(id, { heading, direction: order?.heading === heading ? -order.direction : Number(first) });
}

const searchBox = (id) => el("input", { type: "search", placeholder: `Find a ${id}`, "aria-label": `Find a ${id}`, "data-search": id, value: searches.get(id) });
const isSought = (id, name) => name.toLowerCase().includes((searches.get(id) ?? "").toLowerCase());
