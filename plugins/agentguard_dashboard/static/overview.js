// The first page: where the time went, what was done about it, and whether the limits are right.

const CAUSES = [["limit", "Own limit", "red"], ["parent", "Parent", "amber"], ["idle", "Idle", "violet"], ["stalled", "Stalled", "teal"], ["pool", "Waiting for a slot", "grey"]];
const ACTIONS = { retry: "retried", fallback: "fell back", skipped: "skipped", raised: "raised" };

const VERDICTS = {
  "too tight": "red", "times out": "red", loose: "amber", drifting: "amber", close: "amber", "no limit": "soft", "few runs": "soft", fine: "green",
};

function taskColumns({ thresholds }) {
  const timeouts = (task) => task.timeouts + task.expired;
  return [
    column("Task", (task) => task.task, (name) => link("limits", name)),
    minor("Attempts", (task) => task.count, number),
    column("Timeouts", timeouts, number),
    minor("Rate", (task) => timeouts(task) / task.count, (rate) => toned(percent(rate), rate > thresholds.timeout_rate && "red")),
    minor("Lost to hangs", (task) => task.lost, (lost) => (lost ? duration(lost) : NONE)),
    minor("p50", (task) => task.p50, duration),
    minor("p95", (task) => task.p95, duration),
    minor("p99", (task) => task.p99, duration),
    minor("Limit now", (task) => task.verdict.limit, duration),
    column("Verdict", (task) => -Object.keys(VERDICTS).indexOf(task.verdict.words), (_, { verdict }) => badge(verdict.words, VERDICTS[verdict.words])),
    minor("Set it to", ({ verdict }) => verdict.setting && verdict.set, (set, { verdict }) => (set == null ? "keep" : verdict.setting.includes("learned") && !verdict.varies ? "learned" : duration(set))),
  ];
}

function answer(question, hue, headline, ...detail) {
  return el("section.card.third.answer", tone(hue), { "aria-label": question }, el("h2", question), el("strong", headline), el("p", detail));
}

const stageLabel = (stage) => (stage.is_task ? link("limits", stage.name) : named(stage.name));

function whereAnswer(summary) {
  const [top] = summary.stages.longest;
  const headline = [stageLabel(top), ` took ${percent(summary.seconds ? top.seconds / summary.seconds : 1)}`];
  const hangs = top.lost ? `${duration(top.lost)} of that was lost to hangs.` : "None of that was lost to hangs.";
  return answer("Where did the time go?", "blue", headline, `${duration(top.seconds)} of ${duration(summary.seconds)} in all. ${hangs}`);
}

function doneAnswer({ saves, timeouts, stages }, runs) {
  const ways = [["retry", "by a retry"], ["fallback", "by a fallback"], ["hedge", "by a hedge"]].filter(([way]) => saves[way].calls);
  const saved = sum(ways.map(([way]) => saves[way].calls));
  const raised = saves.raised.calls ? `${plural(saves.raised.calls, "failure")} reached the caller.` : "";
  const question = "What was done about it?";
  const resumed = runs?.runs?.filter((run) => run.resumes && run.state === "finished") ?? [];
  const byResume = `${plural(resumed.length, "run")} finished after a resume`;
  if (saved) {
    const how = ways.map(([way, words]) => `${number(saves[way].calls)} ${words}`).join(", ");
    return answer(question, saves.raised.calls > saved ? "amber" : "green", `${plural(saved, "call")} saved`, `${how}. ${resumed.length ? `${byResume}. ` : ""}${raised}`);
  }
  if (resumed.length) {
    return answer(question, "green", byResume, `${plural(sum(resumed.map((run) => run.kept)), "finished call")} did not have to run again. ${raised}`);
  }
  if (!stages.most_cut.length && !raised) return answer(question, "green", "Nothing was needed", "No attempt was cut short.");
  const cuts = timeouts ? plural(timeouts, "timeout") : stages.most_cut.length ? "Work was cut by an enclosing budget" : "No timeouts";
  return answer(question, "amber", "No rescue recorded", `${cuts}, and no retry or fallback that saved a call. ${raised}`);
}

function limitsAnswer({ tasks }) {
  const judged = (words) => tasks.filter((task) => task.verdict.words === words);
  const kinds = [["too tight", "Too tight"], ["times out", "Timing out"], ["drifting", "Drifting"], ["close", "Close to the limit"], ["loose", "Loose"]];
  const found = kinds.map(([words, label]) => [label, judged(words)]).filter(([, group]) => group.length);
  const question = "Are the limits right?";
  if (!found.length) {
    const fine = judged("fine").length;
    return fine
      ? answer(question, "green", "Yes", `Few runs are cut and the wait is short, for ${plural(fine, "task")}.`)
      : answer(question, "grey", "Too early to say", "No task has both a limit and 20 finished runs.");
  }
  const amount = sum(found.map(([, group]) => group.length));
  const advice = ({ setting, set }) => (setting ? ` (set ${duration(set)})` : "");
  const told = ([label, [first, ...rest]]) => [`${label}: `, link("limits", first.task), advice(first.verdict), rest.length ? ` and ${rest.length} more. ` : ". "];
  const hue = VERDICTS[found[0][1][0].verdict.words];
  return answer(question, hue, `${plural(amount, "task")} ${amount === 1 ? "needs" : "need"} a look`, found.map(told));
}

function totals(summary, runs) {
  const { attempts, timeouts, thresholds, false_kills: kills } = summary;
  const killed = kills.marked + kills.retried;
  const spending = runs?.runs?.filter((run) => run.spent) ?? [];
  const spent = (unit) => sum(spending.map((run) => run.spent[unit]));
  return el("section.card", { "aria-label": "Totals" }, figures(
    ["Attempts", number(attempts), `of ${plural(summary.task_count, "task")}`],
    ["Timeout rate", percent(timeouts / attempts), joined([plural(timeouts, "timeout"), summary.expired > 0 && `${number(summary.expired)} while waiting for a slot`]), timeouts / attempts > thresholds.timeout_rate && "red"],
    ["Lost to hangs", duration(summary.lost), `${percent(summary.seconds && summary.lost / summary.seconds)} of all time`],
    ["False kills", number(killed), `${percent(killed / attempts)} of attempts`, killed / attempts > thresholds.false_kill_rate && "red"],
    ["Drifting tasks", number(summary.drifted), `over ${times(thresholds.drift)} their median`, summary.drifted > 0 && "amber"],
    spending.length > 0 && ["Spent", dollars(spent("dollars")), `${tokens(spent("tokens"))} tokens, in ${runs.total > runs.runs.length ? `the ${runs.runs.length} listed runs` : plural(spending.length, "run")}`],
  ));
}

function timeoutRate({ series, times: starts, thresholds, step }) {
  const x = starts.map(localTime);
  const rates = series.attempts.map((attempts, index) => (attempts ? series.timeouts[index] / attempts : null));
  const traces = [
    bars(x, series.attempts, "Attempts", color("grey", "40"), number, { yaxis: "y2" }),
    line(x, rates, "Timeout rate", "red", percent),
  ];
  const top = Math.max(thresholds.timeout_rate, ...rates) * 1.12;
  const layout = {
    yaxis: { tickformat: ".0%", range: [-top / 60, top], overlaying: "y2", tickmode: "auto", nticks: 6 },
    yaxis2: { visible: false, fixedrange: true, range: [0, 4 * Math.max(...series.attempts)] },
    xaxis: periodAxis({ times: starts, step }),
    shapes: [level(thresholds.timeout_rate, "amber")],
  };
  return card(".half", "Timeout rate", `Share of attempts that ran out of time, per ${duration(step)}`,
    chart("rate", "Timeout rate over time", traces, layout),
    legend([["Timeout rate", "red"], [`Alert at ${percent(thresholds.timeout_rate)}`, "amber"], ["Attempts", "grey"]]));
}

function timeLost({ series, times: starts, lost, step }) {
  const traces = [bars(starts.map(localTime), series.lost, "Lost", color("red", "cc"), duration)];
  return card(".half", "Time lost to hangs", `Spent in attempts that timed out, less known false kills, per ${duration(step)}`,
    lost ? chart("lost", "Time lost to hangs over time", traces, { xaxis: periodAxis({ times: starts, step }), yaxis: secondsAxis(series.lost) }) : none("No time was lost to hangs."));
}

function timeByStage(summary) {
  const { by, longest } = summary.stages;
  const row = (stage) => share(
    stageLabel(stage),
    joined([duration(stage.seconds), stage.lost && `${duration(stage.lost)} hung`]),
    [[stage.seconds - stage.lost, "blue", "Working"], [stage.lost, "red", "Hung"]],
    longest[0].seconds,
  );
  const about = by === "stage" ? "All attempts in each budget added up, also concurrent and nested ones" : "These attempts ran in no named budget, so there are no stages";
  return card(".half", `Time by ${by}`, about, longest.map(row), legend([["Working", "blue"], ["Hung", "red"]]), cutShort(longest.length, summary.stages.count));
}

function causesByStage(summary) {
  const { by, most_cut: stages } = summary.stages;
  const cuts = (stage) => sum(Object.values(stage.causes));
  const row = (stage) => share(
    stageLabel(stage),
    `${number(cuts(stage))} of ${number(stage.attempts)}`,
    CAUSES.map(([cause, label, hue]) => [stage.causes[cause], hue, `${label}: ${number(stage.causes[cause])}`]),
    cuts(stages[0]),
  );
  const told = (stage) => {
    const causes = CAUSES.map(([cause, label]) => stage.causes[cause] && `${number(stage.causes[cause])} ${label.toLowerCase()}`);
    const actions = Object.entries(ACTIONS).map(([action, words]) => stage.actions[action] && `${number(stage.actions[action])} ${words}`);
    const element = row(stage);
    if (joined(actions)) element.append(el("small", `${joined(causes)} → ${joined(actions)}`));
    return element;
  };
  return card(".half", `Causes by ${by}`, "What cut attempts short, and what followed",
    stages.length ? [stages.map(told), legend(CAUSES.map(([, label, hue]) => [label, hue])), cutShort(stages.length, summary.stages.cut_count)] : none("Nothing was cut short."));
}

function saves({ saves: ways }, runs) {
  const row = (name, text, amount) => el(".save", el("b", name), el("span.about", text), el("span", amount == null ? "…" : number(amount)));
  const inRuns = ({ runs: amount }) => (amount ? `, in ${plural(amount, "run")}` : "");
  const outOf = (amount, words) => (amount ? `, of ${number(amount)} ${words}` : "");
  const latest = runs?.total > runs?.runs?.length ? `, among the ${runs.runs.length} listed,` : "";
  const resumed = runs?.runs?.filter((run) => run.resumes) ?? [];
  const kept = `${plural(sum(resumed.map((run) => run.kept)), "call")} (${duration(sum(resumed.map((run) => run.kept_seconds)))})`;
  return card(".half", "What saved the work", "How often each safety net held",
    row("Retry", `Calls that succeeded on a later attempt${outOf(ways.retry.tried, "retried")}${inRuns(ways.retry)}`, ways.retry.calls),
    row("Fallback", `Calls handed to their fallback${inRuns(ways.fallback)}`, ways.fallback.calls),
    row("Resume",
      `Runs${latest} that finished after a resume${outOf(resumed.length, `resumed; ${kept} not repeated`)}`,
      runs?.runs && resumed.filter((run) => run.state === "finished").length),
    row("Hedge", `Calls won by a second attempt${outOf(ways.hedge.tried, "hedged")}${inRuns(ways.hedge)}`, ways.hedge.calls),
    row("Skip", `Optional budgets given up so that the rest could go on${inRuns(ways.skipped)}`, ways.skipped.calls));
}

function falseKills({ false_kills: kills, store_argument: store }) {
  const columns = [
    column("Latest timeouts", (timeout) => timeout.task, (name) => link("limits", name)),
    minor("Started", (timeout) => timeout.started_at, moment),
    column("Cut after", (timeout) => timeout.duration, duration),
    column("Id", (timeout) => timeout.id, (id, { marked }) => (marked ? badge("false kill", "red") : el("code.whole", id))),
  ];
  const unmarked = kills.latest.find((timeout) => !timeout.marked);
  return card(".half", "False kills", "Healthy work that a limit cut",
    figures(["Shown by a retry", number(kills.retried), "it needed longer"], ["Marked", number(kills.marked), "by a person"],
      ["In shadow mode", number(kills.shadow), "would have been cut"]),
    kills.latest.length > 0 && table("timeouts", columns, kills.latest, { total: kills.timeouts, key: (timeout) => timeout.id }),
    unmarked && command(`agentguard history false-kill ${store} ${unmarked.id}`, "If the latest one was healthy, mark it"));
}

function overviewPage({ overview: summary, runs, attention, pools }) {
  return [
    attentionCard(attention),
    whereAnswer(summary), doneAnswer(summary, runs), limitsAnswer(summary),
    totals(summary, runs),
    crowdedPools(summary, pools),
    timeoutRate(summary), timeLost(summary),
    timeByStage(summary), causesByStage(summary),
    card("", "Ten worst tasks", "By time lost to hangs, then timeouts, then p95", 
      table("worst", taskColumns(summary), summary.tasks.slice(0, 10), { total: summary.task_count, hint: el("a", { href: address({ page: "limits" }) }, "Limits lists them all.") })),
    saves(summary, runs), falseKills(summary),
  ];
}

function emptyPage({ overview: summary, runs, attention, pools }) {
  const way = (title, about, code) => card(".third", title, about, el("pre", code));
  return [
    attentionCard(attention),
    crowdedPools(summary, pools),
    el("section.card", el("h1", "No history yet"),
      foot("Nothing has been recorded in ", el("code", summary.store), ". If your agent uses another store, name it with ", el("code", "--store URL"), "."),
      runs?.total > 0 && foot("It does hold ", el("a", { href: address({ page: "runs" }) }, plural(runs.total, "run")), ".")),
    way("Import what you have", "CSV, traces, JUnit XML, JMeter results or a job log of GNU parallel", `agentguard history import FILE ${summary.store_argument}`),
    way("Record every step", "Steps in a resumable run are recorded without this", "AGENTGUARD_HISTORY=1 python agent.py"),
    way("Let a limit be learned", "Its step is always recorded", "@ag.step(timeout=ag.learned(default=60))"),
  ];
}
