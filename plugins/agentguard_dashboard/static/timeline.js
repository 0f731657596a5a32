// A run's stages and calls, on one scale of seconds.

const OUTCOMES = {
  ok: "blue", settled: "blue", running: "teal", waiting: "grey", degraded: "amber", "partly failed": "amber", timeout: "red", error: "red", cancelled: "grey", interrupted: "violet",
};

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
    lane: ({ id, name, note, depth = 0, critical = false, title }, shapes, figure) =>
      el(critical ? ".lane.critical" : ".lane", { title, "data-key": id ?? name },
        el(".label", { style: `padding-left:${Math.min(depth, 8) * 14}px` }, named(name), note && el("small", named(note))),
        el(".track", lines.map(([kind, second]) => el(`i.${kind}`, { style: place(second) })), shapes),
        el("span", figure)),
  };
}

function outcomeLegend(outcomes, colors, more) {
  return legend([...[...new Set(outcomes)].map((outcome) => [outcome, colors[outcome] ?? "grey"]), ["critical path", "card", "path"], ...more.filter(Boolean)]);
}

function runTimeline(run) {
  if (!run.bars.length && !run.stages.length) return card("", "Timeline", "", none("No step or named budget has been recorded in this run."));
  const axis = () => scale(Math.max(run.seconds, ...run.bars.map((bar) => bar.eta?.[2] ?? 0)), run.resumed_at.map((second) => ["resumed", second]));
  const [above, below] = [axis(), axis()];
  const stage = (each) => above.lane(
    { name: stageName(each.name), note: each.limit != null && `limit ${duration(each.limit)}`, title: joined(troubles(each.outcomes)) },
    above.bar(".solid", each.ending ? OUTCOMES[each.ending] ?? "red" : Object.keys(each.outcomes).every((outcome) => ["ok", "settled", "running", "waiting"].includes(outcome)) ? "blue" : "amber", each.start, each.end),
    joined([each.error_type ?? each.ending, duration(each.seconds), Object.keys(each.outcomes).length > 0 && plural(sum(Object.values(each.outcomes)), "call")]));
  const call = (bar) => below.lane(
    { ...bar, note: joined([bar.item, bar.calls && plural(bar.calls, "call"), ...troubles(bar.outcomes ?? {}), bar.error_type, !bar.depth && bar.stage]), title: bar.error_type },
    [below.bar(bar.outcome === "ok" ? "" : ".solid", OUTCOMES[bar.outcome] ?? "grey", bar.start, bar.end), bar.eta && below.eta(...bar.eta)],
    joined([bar.outcome !== "ok" && bar.outcome, bar.attempts > 1 && `${bar.attempts} tries`, duration(bar.end - bar.start)]));
  const singles = run.bars.filter((bar) => !bar.calls).length;
  const about = joined([
    "The critical path is the chain of calls that the run waited for",
    run.resumed_at.length && "downtime is left out",
    singles < run.calls && `the ${singles} most telling of ${number(run.calls)} calls have a line`,
  ]);
  return [
    run.stages.some((each) => each.name) && card("", "Stages", "The run's named budgets. Red if one timed out or raised, amber if a call inside it did", above.ruler, run.stages.map(stage),
      cutShort(run.stages.length, run.stage_count, "These are the ones that went wrong or took longest.")),
    run.bars.length > 0 && card("", "Timeline", about, below.ruler, run.bars.map(call),
      outcomeLegend(run.bars.map((bar) => bar.outcome), OUTCOMES,
        [run.resumed_at.length && ["resumed here", "violet", "dashed"], run.bars.some((bar) => bar.eta) && ["ETA interval", "green"]])),
  ];
}
