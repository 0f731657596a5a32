// Pools and load.

const POOL_COLORS = ["blue", "amber", "green", "violet", "teal", "red", "soft", "grey"];

function loadCard({ load, times: starts, step }) {
  const about = "CPU, memory, GPU and queue depth as attempts started. Above 0.5 it widens learned limits";
  if (!load) return card("", "Load", about, none("No load was recorded. It is sampled while learned limits or pools are in use."));
  const x = starts.map(localTime);
  const format = (value) => value?.toFixed(2) ?? NONE;
  const traces = [line(x, load.peak, "Peak", "grey", format), line(x, load.mean, "Mean", "blue", format)];
  return card("", "Load", about, chart("load", "Load over time", traces, { xaxis: periodAxis({ times: starts, step }), yaxis: { range: [0, 1.04] }, shapes: [level(0.5, "amber")] }),
    legend([["Mean", "blue"], ["Peak", "grey"], ["Limits start to widen", "amber"]]));
}

function capacityPage({ overview: summary }) {
  const { pools, step } = summary;
  if (!pools.length) {
    return [card("", "Pools", "Slots that steps draw on", none("No step drew on a pool. Give one ", el("code", "pool=Pool(...)"), " to see its use here.")), loadCard(summary)];
  }
  const x = summary.times.map(localTime);
  const traces = (field, format) => pools.map((pool, index) => line(x, pool[field], "", POOL_COLORS[index], format, { hovertemplate: "%{text}<extra></extra>" }));
  const slots = { dtick: Math.ceil(Math.max(1, ...pools.map((pool) => pool.busiest)) / 5) };
  const key = () => legend(pools.map((pool, index) => [named(pool.name), POOL_COLORS[index]]));
  const columns = [
    ["Pool", (pool) => named(pool.name)],
    ["Attempts", (pool) => number(pool.attempts), true],
    ["Slot time", (pool) => duration(pool.held), true],
    ["Most slots at once", (pool) => short(pool.busiest), true],
    ["Mean wait", (pool) => duration(pool.mean_wait)],
    ["p95 wait", (pool) => duration(pool.p95_wait)],
    ["Longest wait", (pool) => duration(pool.longest_wait), true],
  ];
  return [
    card("", "Pools", "Waiting counts against the enclosing budget, not against a step's own limit", table(columns, pools)),
    card(".half", "Slots in use", `Most at once per ${duration(step)}, over all processes`,
      chart("slots", "Slots in use over time", traces("in_use", (slots) => plural(slots, "slot")), { xaxis: periodAxis(summary), yaxis: slots }), key()),
    card(".half", "Waiting for a slot", `Mean per ${duration(step)}`,
      chart("waits", "Waiting for a slot over time", traces("waits", duration), { xaxis: periodAxis(summary), yaxis: secondsAxis(pools.flatMap((pool) => pool.waits)) }), key()),
    loadCard(summary),
  ];
}
