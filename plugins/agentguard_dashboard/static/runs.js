// Resumable runs: the list, and for each one why it stopped and how to go on.

const STATES = {
  unsettled: "red", waiting: "amber", interrupted: "violet", failed: "red", running: "blue", incomplete: "amber", cancelled: "soft", finished: "green",
};

const troubles = (outcomes) => Object.entries(outcomes).filter(([outcome]) => outcome !== "ok").map(([outcome, amount]) => `${number(amount)} ${outcome}`);
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}${/[.!?]$/.test(text) ? "" : "."}`;
/** Progress counts what has ended, well or not, so a run that reached its total tells its troubles instead. */
function doneSoFar({ progress, outcomes, state }) {
  if (progress?.done == null) return NONE;
  if (progress.total && progress.done >= progress.total && state !== "finished") return troubles(outcomes)[0] ?? NONE;
  return progress.total ? `${short(progress.done)} of ${short(progress.total)}` : short(progress.done);
}

const RUN_COLUMNS = {
  id: column("Run", (run) => run.id, (id) => link("runs", id)),
  state: column("State", (run) => run.state, (state) => badge(state, STATES[state])),
  why: minor("Why it stopped", (run) => run.reason, (reason) => (reason ? named(reason) : NONE), { wide: true }),
  done: minor("Progress", (run) => run.progress?.done, (_, run) => doneSoFar(run)),
  updated: minor("Last entered or left", (run) => run.updated_at, moment),
};

function stateFilter(counts, chosen, all) {
  const choice = (state, label, amount) => el("a", { href: address({ page: "runs", state }), "data-key": state, "aria-current": state === chosen ? "true" : null },
    tone(STATES[state] ?? "ink"), `${label} `, el("b", number(amount)));
  return el("nav.chips", { "aria-label": "State" }, all != null && choice("", "all", all),
    Object.keys(STATES).filter((state) => counts[state] || state === chosen).map((state) => choice(state, state, counts[state] ?? 0)));
}

function attentionCard(attention) {
  if (!attention?.runs?.length) return null;
  const total = sum(Object.values(attention.counts));
  const element = card("", "Runs that need a person", "Open one to see how to go on", stateFilter(attention.counts),
    table("attention", Object.values(RUN_COLUMNS), attention.runs, { total, hint: "Choose a state above to see the others." }));
  element.classList.add("urgent");
  return element;
}

function runsPage({ runs, state }) {
  if (!runs.total) return card("", "Runs", "Resumable runs", none("No runs yet. Work inside ", el("code", 'async with resumable("id")'), " shows here."));
  const { id, why, done, updated } = RUN_COLUMNS;
  const spends = runs.runs.some((run) => run.spent);
  const columns = [
    id, RUN_COLUMNS.state, why, done, updated,
    column("Took", (run) => run.seconds, duration),
    minor("Calls", (run) => run.calls, number),
    minor("Timeouts", (run) => run.outcomes.timeout ?? 0, (amount) => toned(number(amount), amount > 0 && "red")),
    minor("Resumes", (run) => run.resumes ?? 0, number),
    ...(spends ? [minor("Tokens", (run) => run.spent?.tokens, tokens), minor("Dollars", (run) => run.spent?.dollars, dollars)] : []),
  ];
  // The server has searched all runs. A report holds only some, and is searched here.
  const found = REPORT ? runs.runs.filter((run) => (!state || run.state === state) && isSought("run", run.id)) : runs.runs;
  const total = !REPORT ? runs.matching : searches.get("run") ? found.length : state ? runs.counts[state] : runs.total;
  const partial = REPORT && runs.runs.length < runs.total;
  return card("", "Runs", "Those that need a person first, then the latest",
    el(".controls", searchBox("run"), stateFilter(runs.counts, state, runs.total)),
    found.length ? table("runs", columns, found, { total, hint: "Search, or choose a state, to find the others." }) : none("Nothing matches."),
    partial && foot(`This report holds ${number(runs.runs.length)} of ${number(runs.total)} runs. The live dashboard searches them all.`));
}

function nextSteps(run) {
  const step = ({ call, key, text, commands }) => el(".step", { "data-key": key },
    el("p", call && [el("b", named(call)), " "], text, key && [" Its idempotency key is ", el("code.whole", key)]),
    commands.map(({ label, line }) => command(line, label)));
  return run.next_steps.length > 0 && card("", "How to go on", "", run.next_steps.map(step));
}

/** The figure for how much is left: by the run's own reports, else by its plan, else by the calls that it began. */
function leftToDo(run) {
  const { done, total, eta } = run.progress ?? {};
  if (run.state === "finished") return null;
  const unfinished = run.calls - (run.outcomes.ok ?? 0) - (run.outcomes.settled ?? 0);
  const plan = run.plans.findLast((each) => each.state !== "complete");
  if (plan) {
    const nodes = sum(Object.values(plan.states));
    return ["Left", plural(nodes - (plan.states.done ?? 0), "node"), `of ${number(nodes)} in its plan`];
  }
  if (total && done < total) return ["Left", `${short(total - done)} of ${short(total)}`, eta != null ? `about ${duration(eta)} more` : `${percent(done / total)} done`];
  if (!unfinished) return ["Left", "The rest", `of the program, after ${plural(run.calls, "saved call")}`];
  return ["Left", plural(unfinished, "call"), "unfinished, and whatever follows"];
}

function sessionsCard({ sessions, session_count: total }) {
  const columns = [
    column("Entered", (session) => session.started_at, (at) => localTime(at).slice(0, 19)),
    column("Ended", (session) => session.outcome, (outcome) => badge(outcome, OUTCOMES[outcome] ?? STATES[outcome])),
    minor("Why", (session) => session.reason, (reason) => (reason ? named(reason) : NONE), { wide: true }),
    column("Took", (session) => session.ended_at && session.ended_at - session.started_at, duration),
  ];
  return total > 1 && card("", "Sessions", "Each time that a process entered the run", table("sessions", columns, sessions, { total, hint: "These are the latest." }));
}

function spendCard({ caps }) {
  const against = (unit, format) => column(sentence(unit).slice(0, -1), (cap) => cap.spent[unit], (spent, { limit }) =>
    (limit[unit] == null ? format(spent) : toned(`${format(spent)} of ${format(limit[unit])}`, spent > 0.9 * limit[unit] && "amber")));
  const columns = [column("Budget", (cap) => cap.path, (path) => named(path || "(unnamed)")), against("tokens", tokens), against("dollars", dollars)];
  return caps?.length > 0 && card("", "Spend", "What each capped budget has spent, over all sessions", table("caps", columns, caps));
}

function runPage({ run, name }) {
  if (run.error) return el("section.card", none(named(name), `: ${run.error}.`));
  const [last] = run.bars.filter((bar) => bar.eta).sort((one, other) => other.eta[1] - one.eta[1]);
  const eta = last?.eta.map((second) => second - run.seconds);
  return [
    el("section.card", { "aria-label": "Run summary" },
      el(".heading", el("h1", named(run.id)), badge(run.state, STATES[run.state]), run.trace_id && el("span.about", "trace ", el("code.whole", run.trace_id))),
      run.reason && el("p.reason", run.state === "waiting" ? el("b", sentence(run.reason)) : [el("b", "Why it stopped: "), el("bdi", run.reason)]),
      el(".foot", figures(
        [run.state === "running" ? "So far" : "Took", duration(run.seconds), `from ${moment(run.started_at)}`],
        leftToDo(run),
        eta && ["Running calls end in", duration(eta[1]), `90% within ${duration(eta[0])} to ${duration(eta[2])}`],
        ["Calls", number(run.calls), joined(troubles(run.outcomes)) || (run.calls > 0 && "all ok")],
        ["Resumes", number(run.resumes), run.kept > 0 && `${plural(run.kept, "call")} (${duration(run.kept_seconds)}) not repeated`],
        run.spent && ["Spent", dollars(run.spent.dollars), `${tokens(run.spent.tokens)} tokens`],
      ))),
    nextSteps(run),
    spendCard(run),
    run.plans.map(planCard),
    runTimeline(run),
    sessionsCard(run),
  ];
}
