// One task's predictions against what happened, and the drift and tier of all tasks.

const TIERS = { default: "declared default", profile: "profile", model: "ONNX model" };

function finding({ verdict, drift }) {
  const { limit, used, killed, timeout_rate: rate } = verdict;
  const current = `${verdict.varies ? "about " : ""}${duration(limit)}`;
  return {
    "too tight": `The limit of ${current} cut, or would have cut, ${plural(killed, "healthy run")}.`,
    "times out": `${percent(rate)} of attempts time out. ` + (used == null ? "None has finished."
      : used > 0.9 ? "Finished runs come close to the limit, so some of those were probably healthy." : "Finished runs end well before the limit, so these look like real hangs."),
    drifting: `Its median is ${times(drift?.ratio ?? 1)} what it was in the 30 days before.`,
    "no limit": "It has no limit of its own, so a hang lasts as long as its budget.",
    "few runs": `Too few runs have finished to judge the limit of ${current}. A learned limit adjusts itself as they come.`,
    loose: `The limit of ${current} is ${times(1 / Math.max(used, 1e-6))} what the slowest 1% of runs take.`,
    close: `Finished runs reach the limit of ${current}, so some of its timeouts were probably healthy.`,
    fine: `The limit of ${current} cuts few runs, and is not far above the slowest.`,
  }[verdict.words];
}

/** The value to set, and what it would have done to the latest attempts. */
function remedy({ words, limit, varies, set, setting, attempts, healthy, killed, would_cut: cut, hangs, saved }) {
  const cuts = `${cut ? number(cut) : "none"} of the ${plural(healthy, "healthy run")}`;
  const over = `Over the last ${plural(attempts, "attempt")}`;
  if (!setting) {
    const race = words === "times out" && [" If the step is idempotent, ", el("code", "hedge=True"), " races a second attempt against a hang."];
    return ["Keep ", varies ? "it as it is" : el("code", `timeout=${limit}`), `. ${over} it cuts ${cuts}.`, race];
  }
  const spared = killed > cut && `spared ${plural(killed - cut, "healthy run")}`;
  const waiting = saved > 0 ? `saved ${duration(saved)} on ${plural(hangs, "hang")}`
    : saved < 0 && `waited ${duration(-saved)} longer for ${plural(hangs, "hang")}`;
  const ahead = !hangs && limit > set ? ` A hang would end ${duration(limit - set)} sooner.` : "";
  return ["Set ", el("code.whole", setting), `. ${over} that would have ${new Intl.ListFormat("en").format([spared, waiting, `cut ${cuts}`].filter(Boolean))}.${ahead}`];
}

function taskHeading(summary, task, view) {
  const choices = summary.tasks.filter((each) => !REPORT || each === task || REPORT.task.has(each.task));
  choices.sort((one, other) => one.task.localeCompare(other.task));
  const option = (each) => el("option", { value: JSON.stringify(each.task), "data-key": each.task, selected: each === task ? "" : null }, each.task);
  const { words, limit, varies } = task.verdict;
  return el("section.card", { "aria-label": "Task summary" },
    el(".heading", el("select", { "aria-label": "Task" }, choices.map(option)), badge(words, VERDICTS[words])),
    el("p.reason", finding(task), " ", remedy(task.verdict)),
    el(".foot", figures(
      ["Attempts", number(task.count), joined([`${number(task.timeouts)} timed out`, task.expired > 0 && `${number(task.expired)} expired waiting for a slot`])],
      ["p50", duration(task.p50), view.under_p50 != null && `${percent(view.under_p50)} under the predicted`],
      ["p95", duration(task.p95), view.under_p95 != null && `${percent(view.under_p95)} under the predicted`],
      ["p99", duration(task.p99), task.max != null && `longest ${duration(task.max)}`],
      ["Limit now", duration(limit), task.source ? `from the ${TIERS[task.source] ?? task.source}` : limit != null && (varies ? "the median; it varies" : "not learned")],
      ["False kills", number(task.false_kills), task.shadow_kills > 0 && `${number(task.shadow_kills)} more in shadow mode`],
    )));
}

const DOTS = [
  ["Finished", "blue", "circle", (outcome, killed) => !killed && (outcome === "ok" || outcome === "error")],
  ["Cancelled", "grey", "triangle-up", (outcome) => outcome === "cancelled"],
  ["Timed out", "red", "x", (outcome, killed) => !killed && outcome === "timeout"],
  ["False kill", "violet", "diamond", (_, killed) => killed],
];

/** A trace for each kind of ending that occurs. */
function dots(points, x) {
  const traces = DOTS.map(([name, hue, symbol, matches]) => {
    const chosen = points.at.map((_, index) => index).filter((index) => x[index] != null && matches(points.outcome[index], points.false_kill[index]));
    const told = (index) => `${duration(points.seconds[index])} at ${moment(points.at[index])}<br>p50 ${duration(points.p50[index])}, ` +
      `p95 ${duration(points.p95[index])}, limit ${duration(points.limit[index])}`;
    const marker = { color: color(hue), symbol, size: symbol === "circle" ? 5 : 7, opacity: symbol === "circle" ? 0.6 : 0.85 };
    const trace = line(chosen.map((index) => x[index]), chosen.map((index) => points.seconds[index]), name, hue, duration);
    return { ...trace, mode: "markers", marker, text: chosen.map(told), meta: hue };
  });
  return traces.filter((trace) => trace.x.length);
}

const guide = (x, y, hue, width, more = {}) => ({ x, y, mode: "lines", hoverinfo: "skip", line: { color: color(hue), width }, ...more });
const interval = (x, p50, p95) => [
  guide(x, p50, "green", 1.5, { connectgaps: true }),
  guide(x, p95, "green", 0, { connectgaps: true, fill: "tonexty", fillcolor: color("green", "2b") }),
];

/** A running median: predictions follow each attempt's size, and a line through them all would hide the dots. */
function smooth(values) {
  const reach = Math.floor(values.length / 40);
  return values.map((value, index) => {
    if (value == null) return null;
    const near = values.slice(Math.max(0, index - reach), index + reach + 1).filter((each) => each != null);
    return near.sort((one, other) => one - other)[near.length >> 1];
  });
}

function predictedAndActual({ points, recorded, attempts }) {
  const x = points.at.map(localTime);
  const actual = dots(points, x);
  const limited = points.limit.some((limit) => limit != null);
  const limits = recorded ? smooth(points.limit) : points.limit;
  const traces = [...interval(x, smooth(points.p50), smooth(points.p95)), guide(x, limits, "amber", 1.5), ...actual];
  const layout = { hovermode: "closest", yaxis: logSecondsAxis([...points.seconds, ...limits, ...smooth(points.p95)]) };
  const about = joined([
    recorded ? "The lines follow the typical prediction; hover over an attempt for its own" : "No predictions were recorded, so the band comes from the 100 runs before each attempt",
    x.length < attempts && `${number(x.length)} of ${number(attempts)} shown, favouring timeouts`,
  ]);
  return card("", "Predicted against actual", about, chart("actual", "Durations, predictions and limits over time", traces, layout, ".tall"),
    legend([...actual.map((trace) => [trace.name, trace.meta]), ["p50 to p95", "green"], ...(limited ? [["Limit", "amber"]] : [])]));
}

function calibration({ points }) {
  const pairs = points.p50.map((p50, index) => [p50, points.p95[index]]).filter(([p50]) => p50 > 0).sort((one, other) => one[0] - other[0]);
  const about = "Actual time by predicted median, with the typical interval. Half should lie below it, and 5% above";
  if (!pairs.length) return card(".half", "Accuracy", about, none("Nothing has been predicted for this task yet."));
  const xaxis = logSecondsAxis(points.p50);
  const ratios = pairs.map(([p50, p95]) => p95 / p50).sort((one, other) => one - other);
  const ends = xaxis.range.map((power) => 10 ** power);
  const upper = ends.map((end) => end * ratios[ratios.length >> 1]);
  const traces = [...interval(ends, ends, upper), ...dots(points, points.p50)];
  const layout = { hovermode: "closest", xaxis: { ...xaxis, title: { text: "Predicted p50", standoff: 6, font: { size: 12 } } }, yaxis: logSecondsAxis(traces.flatMap((trace) => trace.y)) };
  return card(".half", "Accuracy", about, chart("accuracy", "Actual against predicted durations", traces, layout));
}

function taskDrift({ drift, last_seen: last }, { days }, thresholds) {
  const x = days.at.map(localTime);
  const about = drift
    ? `The last 3 days' median is ${duration(drift.recent)}, ${times(drift.ratio)} the ${duration(drift.baseline)} of the 30 days before`
    : "Drift needs 10 finished runs in the last 3 days, and 10 in the 30 days before";
  const alert = drift ? drift.baseline * thresholds.drift : 0;
  const hues = days.at.map((at) => (at > last - 3 * 86400 ? color(drift?.drifted ? "amber" : "blue") : color("grey", "99")));
  const layout = { yaxis: secondsAxis([...days.median, alert]), shapes: drift ? [level(alert, "red")] : [] };
  return card(".half", "Daily median", about, chart("drift", "Daily median duration", [bars(x, days.median, "Median", hues, duration)], layout),
    drift && legend([["30 days before", "grey"], ["Last 3 days", drift.drifted ? "amber" : "blue"], [`Drift above ${duration(alert)}`, "red"]]));
}

function driftOfAll({ drift: tasks, drift_count: total, thresholds }) {
  const columns = [
    column("Task", (task) => task.task, (name) => link("limits", name)),
    minor("30 days before", (task) => task.drift.baseline, duration),
    column("Last 3 days", (task) => task.drift.recent, duration),
    column("Change", (task) => task.drift.ratio, (ratio, { drift }) => toned(times(ratio), drift.drifted && "amber")),
  ];
  return card(".half", "Drift", `Medians up to each task's last attempt; it drifts above ${times(thresholds.drift)}`,
    tasks.length ? table("drift", columns, tasks.slice(0, 6), { total, hint: "These slowed the most." }) : none("No task has more than 3 days of history yet."));
}

function modelCard(model) {
  const about = "What would decide a learned limit now";
  if (!model || model.error) return card(".half", "Model", about, none(model?.error ?? "Reading the model…"));
  const served = (tier) => model.tiers.filter(([, each]) => each === tier).length;
  const trained = model.trained_at != null;
  const age = Math.max(0, now() - model.trained_at);
  return card(".half", "Model", about,
    figures(trained ? ["Model age", age < 60 ? "new" : duration(age), `trained ${moment(model.trained_at)}`] : ["Model age", "No model", "profiles serve until one does better"]),
    Object.entries(TIERS).reverse().map(([tier, label]) => share(`By the ${label}`, plural(served(tier), "task"), [[served(tier), "blue"]], model.tiers.length)),
    !trained && foot("With the train extra one is trained in the background, or at once by ", el("code", "agentguard train"), "."));
}

function limitsPage({ overview: summary, task: view, model, name }) {
  const task = summary.tasks.find((each) => each.task === name);
  const listed = summary.tasks.length < summary.task_count ? `The worst ${number(summary.tasks.length)} of ${number(summary.task_count)}` : "The worst first";
  const found = summary.tasks.filter((each) => isSought("task", each.task));
  return [
    task && !view.error
      ? [taskHeading(summary, task, view), predictedAndActual(view), calibration(view), taskDrift(task, view, summary.thresholds)]
      : el("section.card", none(named(name), `: ${view.error ?? "this task is not among those listed"}.`)),
    driftOfAll(summary), modelCard(model),
    card("", "All tasks", listed, el(".controls", searchBox("task")),
      found.length ? table("tasks", taskColumns(summary), found, { hint: "Search or sort to find the others." }) : none("Nothing matches.")),
  ];
}
