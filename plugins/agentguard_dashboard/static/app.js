// Which page shows, and where its data comes from: the server, or the report's own copy.

const REPORT = JSON.parse(document.getElementById("report").textContent);
if (REPORT) Object.assign(REPORT, { task: new Map(REPORT.task), run: new Map(REPORT.run) });

const PAGES = { overview: "Overview", runs: "Runs", limits: "Limits", capacity: "Capacity" };
const PERIODS = { "1h": "1 h", "24h": "24 h", "7d": "7 d", "30d": "30 d", all: "All" };
const REFRESH_MS = 3000;
const PATIENCE_MS = 5000;
const main = document.querySelector("main");
const now = () => REPORT?.written_at ?? Date.now() / 1000;

// A name may not be valid Unicode, which a URL cannot carry without JSON's escapes.
const escaped = (name) => JSON.stringify(name).slice(1, -1);

function here() {
  const [page, query] = location.hash.slice(1).split("?");
  const fields = new URLSearchParams(query);
  const known = (value, choices, usual) => (Object.hasOwn(choices, value) ? value : usual);
  let name = fields.get("name") ?? "";
  try {
    name = JSON.parse(`"${name}"`);
  } catch {
    // Typed by hand, so it stands for itself.
  }
  return { page: known(page, PAGES, "overview"), period: known(fields.get("period"), PERIODS, "all"), state: known(fields.get("state"), STATES, ""), name };
}

function address(changes) {
  const { page, period, name, state } = { ...here(), ...(changes.page && { name: "", state: "" }), ...changes };
  const query = new URLSearchParams({ ...(name && { name: escaped(name) }), ...(state && { state }), ...(period !== "all" && { period }) });
  return `#${page}${query.size ? "?" : ""}${query}`;
}

/** A task or run that does not exist comes as `{error}`. Any other failure is thrown. */
async function fetchView(view, { period = "all", name = "", state = "", search = "" } = {}) {
  if (REPORT) return name ? (REPORT[view].get(name) ?? { error: `this report holds no details of this ${view}` }) : REPORT[view];
  const query = new URLSearchParams({ period, state, name: escaped(name), search: escaped(search) });
  const response = await fetch(`api/${view}?${query}`).catch(() => {
    throw new Error("The dashboard's server does not answer. Start it again with agentguard dashboard.");
  });
  const answer = await response.json();
  if (response.status === 403) throw new Error(`The dashboard was started again: ${answer.error}.`);
  if (!response.ok && response.status !== 404) throw new Error(`The store cannot be read: ${answer.error}`);
  return answer;
}

// What a page can be drawn without, so that it never waits for these.
const LATE = { overview: "runs", limits: "model" };
const late = { runs: REPORT?.runs, model: REPORT?.model };

/** Return the function that draws a page, and the views that it draws. */
async function gather({ page, period, name, state }) {
  if (page === "runs") {
    return name ? [runPage, { run: await fetchView("run", { name }), name }] : [runsPage, { runs: await fetchView("runs", { state, search: searches.get("run") }), state }];
  }
  const beside = (view, ...pages) => pages.includes(page) && fetchView(view);
  const [overview, attention, pools] = await Promise.all([fetchView("overview", { period }), beside("attention", "overview"), beside("pools", "overview", "capacity")]);
  if (page === "capacity") return [capacityPage, { overview, pools }];
  if (!overview.attempts) return [emptyPage, { overview, attention, pools }];
  if (page === "overview") return [overviewPage, { overview, attention, pools }];
  // The worst task may change while it is being read about, so the first choice stays.
  entry.task = name || entry.task || overview.tasks[0].task;
  return [limitsPage, { overview, name: entry.task, task: await fetchView("task", { period, name: entry.task }) }];
}

function showNavigation({ page, period }) {
  const links = (choices, field, current) => Object.entries(choices).map(([value, label]) =>
    el("a", { href: address({ [field]: value }), "aria-current": value === current ? "page" : null }, label));
  morph(document.getElementById("pages"), links(PAGES, "page", page));
  morph(document.getElementById("periods"), !REPORT && page !== "runs" && links(PERIODS, "period", period));
  document.title = `${PAGES[page]} · agentguard`;
}

/** What is on screen: the function that drew it, its views, and when they were read. */
let drawn = {};

function showStatus(problem = "") {
  const { overview: summary, name } = drawn.views ?? {};
  const covered = summary?.attempts ? `${moment(summary.start)} to ${moment(summary.end)}, the last attempt` : "";
  const back = here().page === "runs" && name && el("a", { href: address({ page: "runs" }) }, "← All runs");
  const stale = drawn.at ? `Not updated since ${localTime(drawn.at).slice(11, 19)}` : "Not updated";
  const status = REPORT ? `Report of ${moment(REPORT.written_at)}` : problem ? toned(stale, "red") : "Live";
  morph(document.getElementById("context"), el("span", covered, back), el("span", { role: "status" }, status, summary && ` · ${summary.store}`));
  const banner = document.getElementById("problem");
  morph(banner, problem);
  banner.hidden = !problem;
}

function paint() {
  if (!drawn.page) return;
  morph(main, drawn.page({ ...late, ...drawn.views }));
  performance.mark("text");
}

// Each entry of the browser's history has its own scroll positions.
history.scrollRestoration = "manual";
const entries = new Map();
let entry;

const scrolling = () => ({ top: scrollY, boxes: [...main.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]) });

function enter() {
  const [left, place] = [entry, here()];
  if (left && !left.arriving) Object.assign(left, scrolling());
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  const stays = left?.place.page === place.page && left.place.name === place.name;
  entry = entries.get(history.state.id) ?? { top: history.state.top ?? (stays ? scrollY : 0), boxes: [], place };
  entries.set(history.state.id, Object.assign(entry, { arriving: true }));
  main.ariaBusy = "true";
  showNavigation(place);
  return update();
}

function arrive() {
  main.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(entry.boxes[index] ?? [0, 0])));
  scrollTo(0, entry.top);
  entry.arriving = false;
}

let turn = 0;

async function update() {
  const mine = ++turn;
  const overdue = setTimeout(() => mine === turn && showStatus("The store is slow to answer. Still waiting for it."), PATIENCE_MS);
  try {
    const [page, views] = await gather(here()).finally(() => clearTimeout(overdue));
    if (mine !== turn) return;
    const [before, state] = [drawn.state, JSON.stringify([location.hash, views, color("card")])];
    drawn = { page, views, state, at: now() };
    showStatus();
    if (state !== before) paint();
    if (entry.arriving) arrive();
    if (state !== before) await drawCharts();
    performance.mark("charts");
    if (mine === turn) main.ariaBusy = "false";
    const view = LATE[here().page];
    if (view && !REPORT) {
      const answer = await fetchView(view).catch((error) => ({ error: error.message }));
      if (JSON.stringify(answer) !== JSON.stringify(late[view])) {
        late[view] = answer;
        paint();
      }
    }
  } catch (error) {
    if (mine !== turn) return;
    if (entry.arriving) {
      drawn = {};
      morph(main, none("This page will appear as soon as it can be read."));
    }
    showStatus(error.message);
    main.ariaBusy = "false";
  }
}

async function keepCurrent() {
  const began = performance.now();
  if (!document.hidden) await update();
  setTimeout(keepCurrent, Math.min(15_000, Math.max(REFRESH_MS, 4 * (performance.now() - began))));
}

// The page's nodes are reused for other content, so none has a listener of its own.
let typing;
main.addEventListener("input", ({ target }) => {
  if (!target.dataset.search) return;
  searches.set(target.dataset.search, target.value);
  clearTimeout(typing);
  if (target.dataset.search === "run" && !REPORT) typing = setTimeout(update, 150);
  else paint();
});
main.addEventListener("change", ({ target }) => {
  if (target.matches("select")) location.hash = address({ name: JSON.parse(target.value) });
});
main.addEventListener("click", ({ target }) => {
  if (target.dataset.sort) {
    sortBy(target);
    paint();
  } else if (target.matches(".copy")) {
    getSelection().selectAllChildren(target.previousSibling);
    navigator.clipboard?.writeText(target.previousSibling.textContent).catch(() => {}); // It stays selected for Ctrl-C.
  }
});
addEventListener("hashchange", enter);
addEventListener("beforeunload", () => history.replaceState({ ...history.state, top: scrollY }, ""));
document.addEventListener("visibilitychange", () => document.hidden || update());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", update);
enter().then(() => REPORT || setTimeout(keepCurrent, REFRESH_MS));
