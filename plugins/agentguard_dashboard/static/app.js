// Which page shows, and where its data comes from: the server, or the report's own copy.

const REPORT = JSON.parse(document.getElementById("report").textContent);
if (REPORT) Object.assign(REPORT, { task: new Map(REPORT.task), run: new Map(REPORT.run) });

const PAGES = { overview: "Overview", limits: "Limits", capacity: "Capacity", runs: "Runs" };
const PERIODS = { "1h": "1 h", "24h": "24 h", "7d": "7 d", "30d": "30 d", all: "All" };
const REFRESH_MS = 3000;
const main = document.querySelector("main");
const now = () => REPORT?.written_at ?? Date.now() / 1000;

// A name may not be valid Unicode, which a URL cannot carry without JSON's escapes.
const escaped = (name) => JSON.stringify(name).slice(1, -1);

function here() {
  const [page, query] = location.hash.slice(1).split("?");
  const fields = new URLSearchParams(query);
  const period = fields.get("period");
  let name = fields.get("name") ?? "";
  try {
    name = JSON.parse(`"${name}"`);
  } catch {
    // Typed by hand, so it stands for itself.
  }
  return { page: Object.hasOwn(PAGES, page) ? page : "overview", period: Object.hasOwn(PERIODS, period) ? period : "all", name };
}

function address(changes) {
  const from = here();
  const { page, period, name } = { ...from, ...(changes.page && { name: "" }), ...changes };
  const query = new URLSearchParams({ ...(name && { name: escaped(name) }), ...(period !== "all" && { period }) });
  return `#${page}${query.size ? "?" : ""}${query}`;
}

async function fetchView(view, { period = "all", name = "" } = {}) {
  if (REPORT) return name ? (REPORT[view].get(name) ?? { error: `this report holds no details of this ${view}` }) : REPORT[view];
  const response = await fetch(`api/${view}?${new URLSearchParams({ period, name: escaped(name) })}`).catch(() => {
    throw new Error("The dashboard's server does not answer. This is what it last said.");
  });
  return response.json();
}

// What a page can be drawn without, so that it never waits for these.
const late = { runs: REPORT?.runs, model: REPORT?.model };

async function gather({ page, period, name }) {
  if (page === "runs") {
    return name ? [runPage, { run: await fetchView("run", { name }) }, name] : [runsPage, { runs: await fetchView("runs") }];
  }
  const overview = await fetchView("overview", { period });
  if (overview.error) throw new Error(overview.error);
  if (!overview.attempts) return [emptyPage, { overview, runs: late.runs }];
  if (page === "capacity") return [capacityPage, { overview }];
  if (page === "overview") return [overviewPage, { overview, runs: late.runs }];
  const chosen = name || overview.tasks[0].task;
  return [limitsPage, { overview, task: await fetchView("task", { period, name: chosen }), model: late.model }, chosen];
}

function showNavigation({ page, period }) {
  const links = (choices, field, current) => Object.entries(choices).map(([value, label]) =>
    el("a", { href: address({ [field]: value }), "aria-current": value === current ? "page" : null }, label));
  document.getElementById("pages").replaceChildren(...links(PAGES, "page", page));
  document.getElementById("periods").replaceChildren(...(REPORT || page === "runs" ? [] : links(PERIODS, "period", period)));
  document.title = `${PAGES[page]} · agentguard`;
}

function showContext(summary) {
  const covered = summary?.attempts ? `${moment(summary.start)} to ${moment(summary.end)}, the last attempt` : "";
  const origin = joined([REPORT ? `Report of ${moment(REPORT.written_at)}` : "Live", summary?.store]);
  const back = here().page === "runs" && here().name && el("a", { href: address({ page: "runs" }) }, "← All runs");
  document.getElementById("context").replaceChildren(el("span", covered, back), el("span", origin));
}

function showProblem(message) {
  Object.assign(document.getElementById("problem"), { textContent: message, hidden: !message });
}

let turn = 0;
let shown = "";

async function show() {
  const mine = ++turn;
  const [render, views, name] = await gather(here());
  if (mine !== turn) return;
  showProblem("");
  const state = JSON.stringify([location.hash, views, color("card")]);
  if (state === shown) return;
  shown = state;
  const scrolled = [...main.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  main.replaceChildren(...[render(views, name)].flat(Infinity));
  main.querySelectorAll(".scroll").forEach((box, index) => box.scrollTo(...(scrolled[index] ?? [0, 0])));
  showContext(views.overview);
  performance.mark("text");
  await drawCharts();
  performance.mark("charts");
}

const inUse = () => main.querySelector("input:focus, select:focus") || !getSelection().isCollapsed;

async function update({ moved }) {
  try {
    if (moved) {
      main.ariaBusy = "true";
      showNavigation(here());
    } else if (inUse()) return;
    await show();
    if (moved) scrollTo(0, 0);
    main.ariaBusy = "false";
    const view = { overview: "runs", limits: "model" }[here().page];
    if (view && !REPORT) {
      late[view] = await fetchView(view);
      if (!inUse()) await show();
    }
  } catch (error) {
    showProblem(error.message);
    main.ariaBusy = "false";
  }
}

async function keepCurrent() {
  const began = performance.now();
  if (!document.hidden) await update({ moved: false });
  setTimeout(keepCurrent, Math.max(REFRESH_MS, 4 * (performance.now() - began)));
}

addEventListener("hashchange", () => update({ moved: true }));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => update({ moved: false }));
update({ moved: true }).then(() => REPORT || setTimeout(keepCurrent, REFRESH_MS));
