// Resumable runs, and each one's timeline and plans.

const STATES = { running: "blue", finished: "green", unfinished: "amber", interrupted: "violet", unsettled: "red", unreadable: "red" };
const OUTCOMES = {
  ok: "blue", settled: "blue", running: "teal", degraded: "amber", timeout: "red", error: "red", cancelled: "grey", interrupted: "violet",
};

const troubles = (outcomes) => Object.entries(outcomes).filter(([outcome]) => outcome !== "ok").map(([outcome, amount]) => `${number(amount)} ${outcome}`);

function runsPage({ runs }) {
  if (runs.error) return el("section.card", none(runs.error));
  if (!runs.total) return card("", "Runs", "Resumable runs", none("No runs yet. Work inside ", el("code", 'async with resumable("id")'), " shows here."));
  const columns = [
    ["Run", (run) => link("runs", run.id)],
    ["Started", (run) => moment(run.started_at), true],
    ["Took", (run) => duration(run.seconds)],
    ["Calls", (run) => number(run.calls), true],
    ["Resumes", (run) => (run.resumes ? number(run.resumes) : NONE), true],
    ["Not ok", (run) => joined(troubles(run.outcomes)) || NONE, true],
    ["State", (run) => badge(run.state, STATES[run.state])],
  ];
  const about = runs.total > runs.runs.length ? `The latest ${number(runs.runs.length)} of ${number(runs.total)}` : "The latest first";
  return card("", "Runs", about, searchable("run", columns, runs.runs, (run) => run.id));
}

/** Draws lanes on one scale of seconds. Each of `marks` is [class, second], a line through all lanes. */
function scale(end, marks) {
  const length = end || 1;
  const place = (second) => `left:${(100 * second) / length}%`;
  const ticks = secondTicks(length).filter((tick) => tick < 0.96 * length);
  const lines = [...ticks.map((tick) => ["tick", tick]), ...marks];
  const [size, unit] = unitOf(length);
  const label = (tick) => el("span", { style: place(tick) }, tick ? `${short(tick / size)} ${unit}` : "0");
  const bar = (kind, hue, from, to) => el(`i.bar${kind}`, tone(hue, `${place(from)};width:${(100 * (to - from)) / length}%`));
  return {
    ruler: el(".lane.ruler", el(""), el(".track", ticks.map(label)), el("")),
    bar,
    eta: (low, expected, high) => [bar(".eta", "green", low, high), el("i.point", tone("green", place(expected)))],
    lane: ({ name, note, depth = 0, critical = false, title }, shapes, figure) =>
      el(critical ? ".lane.critical" : ".lane", { title },
        el(".label", { style: `padding-left:${Math.min(depth, 8) * 14}px` }, named(name), note && el("small", named(note))),
        el(".track", lines.map(([kind, second]) => el(`i.${kind}`, { style: place(second) })), shapes),
        el("span", figure)),
  };
}

function outcomeLegend(outcomes, colors, more) {
  return legend([...[...new Set(outcomes)].map((outcome) => [outcome, colors[outcome] ?? "grey"]), ["critical path", "card", "path"], ...more.filter(Boolean)]);
}

function runTimeline(run) {
  if (!run.bars.length) return card("", "Timeline", "", none("No step has been recorded in this run."));
  const axis = () => scale(Math.max(run.seconds, ...run.bars.map((bar) => bar.eta?.[2] ?? 0)), run.resumed_at.map((second) => ["resumed", second]));
  const [above, below] = [axis(), axis()];
  const stage = (each) => above.lane(
    { name: stageName(each.name), title: joined(troubles(each.outcomes)) },
    above.bar(".solid", Object.keys(each.outcomes).every((outcome) => ["ok", "running"].includes(outcome)) ? "blue" : "amber", each.start, each.end),
    joined([duration(each.seconds), plural(sum(Object.values(each.outcomes)), "call")]));
  const call = (bar) => below.lane(
    { ...bar, note: joined([bar.calls && plural(bar.calls, "call"), !bar.depth && bar.stage]), title: bar.error_type },
    [below.bar(bar.outcome === "ok" ? "" : ".solid", OUTCOMES[bar.outcome] ?? "grey", bar.start, bar.end), bar.eta && below.eta(...bar.eta)],
    joined([bar.outcome !== "ok" && bar.outcome, bar.attempts > 1 && `${bar.attempts} tries`, duration(bar.end - bar.start)]));
  const singles = run.bars.filter((bar) => !bar.calls).length;
  const about = joined([
    "The critical path is the chain of calls that the run waited for",
    run.resumed_at.length && "downtime is left out",
    singles < run.calls && `the ${singles} most telling of ${number(run.calls)} calls have a line`,
  ]);
  return [
    card("", "Stages", "The time during which each budget had a call running; amber if one went wrong", above.ruler, run.stages.map(stage)),
    card("", "Timeline", about, below.ruler, run.bars.map(call),
      outcomeLegend(run.bars.map((bar) => bar.outcome), OUTCOMES,
        [run.resumed_at.length && ["resumed here", "violet", "dashed"], run.bars.some((bar) => bar.eta) && ["ETA interval", "green"]])),
  ];
}

function runPage({ run }, name) {
  if (run.error) return el("section.card", none(named(name), `: ${run.error}.`));
  const [last] = run.bars.filter((bar) => bar.eta).sort((one, other) => other.eta[1] - one.eta[1]);
  const eta = last?.eta.map((second) => second - run.seconds);
  const unsettled = (call) => foot(named(call.name), " may or may not have had its effect. Find out, then run ",
    el("code", "agentguard runs settle"), " on call ", el("code", call.id.slice(0, 12)), ".");
  return [
    el("section.card", { "aria-label": "Run summary" },
      el(".heading", el("h1", named(run.id)), badge(run.state, STATES[run.state]), run.trace_id && el("span.about", "trace ", el("code", run.trace_id))),
      el(".foot", figures(
        [run.state === "running" ? "So far" : "Took", duration(run.seconds), `from ${moment(run.started_at)}`],
        eta && ["Running calls end in", duration(eta[1]), `90% within ${duration(eta[0])} to ${duration(eta[2])}`],
        ["Calls", number(run.calls), joined(troubles(run.outcomes)) || "all ok"],
        ["Resumes", number(run.resumes), run.kept > 0 && `${plural(run.kept, "call")} (${duration(run.kept_seconds)}) not repeated`],
      )),
      run.unsettled.map(unsettled)),
    run.plans.map(planCard),
    runTimeline(run),
  ];
}
