// Building blocks. Users' text only ever enters the page as text nodes and attribute values.

function el(spec, ...content) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const part of content.flat(Infinity)) {
    if (part == null || part === false) continue;
    if (part.constructor !== Object) element.append(part);
    else for (const [name, value] of Object.entries(part)) if (value != null) element.setAttribute(name, value);
  }
  return element;
}

const tone = (color, more = "") => ({ style: color ? `--tone:var(--${color});${more}` : null });
const badge = (text, color) => el("span.badge", tone(color), text);
const toned = (text, color) => (color ? el("span.toned", tone(color), text) : text);
const none = (...text) => el("p.none", text);
const foot = (...text) => el("p.about.foot", text);
const named = (name) => el("bdi", { title: name }, name);
const link = (page, name) => el("a", { href: address({ page, name }) }, named(name));

function card(width, title, about, ...content) {
  return el(`section.card${width}`, { "aria-label": title }, el("h2", title), el("p.about", about), content);
}

/** Each item is [label, value, note, colour]. */
function figures(...items) {
  const figure = ([label, value, note, color]) =>
    el("", el("dt", label), el("dd", el("b", tone(color), value), el("small", note)));
  return el("dl.figures", items.filter(Boolean).map(figure));
}

/** Each column is [heading, cell of a row, whether a narrow screen leaves it out]. */
function table(columns, rows) {
  const cell = (tag, minor, content) => el(minor ? `${tag}.minor` : tag, content);
  const head = el("tr", columns.map(([heading, , minor]) => cell("th", minor, heading)));
  const body = rows.map((row) => el("tr", columns.map(([, read, minor]) => cell("td", minor, read(row)))));
  return el(".scroll", el("table", el("thead", head), el("tbody", body)));
}

/** Each item is [label, colour, class]. */
function legend(items) {
  return el("p.legend", items.map(([label, color, kind]) => el("span", el(kind ? `i.${kind}` : "i", tone(color)), label)));
}

/** A labelled bar of parts, each [amount, colour, tooltip]. */
function share(label, figure, parts, whole) {
  const piece = ([amount, color, title]) => amount > 0 && el("i", tone(color, `width:${(100 * amount) / whole}%`), { title });
  return el(".share", el("p", el("span", label), el("span", figure)), el(".stack", parts.map(piece)));
}

const searches = new Map();

/** A table with a search box, which keeps its text when the page refreshes. */
function searchable(id, columns, rows, nameOf) {
  const box = el("input", { type: "search", placeholder: `Find a ${id}`, "aria-label": `Find a ${id}` });
  box.value = searches.get(id) ?? "";
  const matching = () => {
    const found = rows.filter((row) => nameOf(row).toLowerCase().includes(box.value.toLowerCase()));
    return found.length ? table(columns, found.slice(0, 200)) : none("Nothing matches.");
  };
  box.addEventListener("input", () => {
    searches.set(id, box.value);
    box.nextSibling.replaceWith(matching());
  });
  return [box, matching()];
}
