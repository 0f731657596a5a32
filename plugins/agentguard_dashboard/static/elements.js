// Building blocks. Users' text only ever enters the page as text nodes and attribute values.

function el(spec, ...content) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const part of content.flat(Infinity)) {
    if (part == null || part === false || part === "") continue;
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
  return el(`section.card${width}`, { "aria-label": title }, el("h2", title), about && el("p.about", about), content);
}

/** Each item is [label, value, note, colour]. */
function figures(...items) {
  const figure = ([label, value, note, color]) =>
    el("", el("dt", label), el("dd", el("b", tone(color), value), el("small", note)));
  return el("dl.figures", items.filter(Boolean).map(figure));
}

const command = (line, label) => el(".command", label && el("small", named(label)), el("pre", el("code", line), el("button.copy", { type: "button" }, "Copy")));

/** Each item is [label, colour, class]. */
function legend(items) {
  return el("p.legend", items.map(([label, color, kind]) => el("span", el(kind ? `i.${kind}` : "i", tone(color)), label)));
}

/** A labelled bar of parts, each [amount, colour, tooltip]. */
function share(label, figure, parts, whole) {
  const piece = ([amount, color, title]) => amount > 0 && el("i", tone(color, `width:${(100 * amount) / whole}%`), { title });
  return el(".share", el("p", el("span", label), el("span", figure)), el(".stack", parts.map(piece)));
}
