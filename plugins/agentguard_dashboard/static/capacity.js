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

/** What history says of each pool, with how full it is now. */
function allPools({ pools: past = [] }, { pools: present }) {
  const pools = new Map(past.map((pool) => [pool.name, pool]));
  for (const state of present) {
    if (state.busy || pools.has(state.name)) pools.set(state.name, { name: state.name, served: 0, expired: 0, ...pools.get(state.name), now: state });
  }
  return [...pools.values()];
}

const poolSize = ({ slots, shared, busy }) => slots * (shared ? 1 : Math.max(1, busy));

function poolsCard(summary, pools) {
  const amount = (color) => (value) => (value == null ? NONE : toned(short(value), value > 0 && color));
  const columns = [
    column("Pool", (pool) => pool.name, named),
    column("Slots", (pool) => pool.now && poolSize(pool.now), (size, { now: state }) =>
      (!state ? NONE : state.shared ? `${number(size)} shared` : state.busy > 1 ? `${state.busy} × ${number(state.slots)}` : number(size))),
    minor("In use now", (pool) => pool.now?.in_use, amount()),
    column("Waiting now", (pool) => pool.now?.waiting, amount("amber")),
    column("Expired waiting", (pool) => pool.expired, amount("red")),
    minor("Served", (pool) => pool.served, number),
    minor("Longest line", (pool) => pool.now || pool.line ? Math.max(pool.longest_line ?? 0, pool.now?.waiting ?? 0) : null, amount()),
    minor("Most in use", (pool) => pool.busiest, amount()),
    minor("Mean wait", (pool) => pool.mean_wait, duration),
    minor("p95 wait", (pool) => pool.p95_wait, duration),
    minor("Longest wait", (pool) => pool.longest_wait, duration),
  ];
  const advice = (pool) => foot(named(pool.name), `: ${plural(pool.expired, "call")} ran out of time before getting a slot. Give it more slots, start fewer calls at once, or give their budget more time.`);
  return card("", "Pools", "Waiting counts against the enclosing budget, not against a step's own limit",
    table("pools", columns, pools, { total: Math.max(pools.length, summary.pool_count ?? 0) }), pools.filter((pool) => pool.expired).slice(0, 3).map(advice));
}

/** For the overview: the pools that hold calls up. */
function crowdedPools(summary, present) {
  const pools = present ? allPools(summary, present).filter((pool) => pool.expired || pool.now?.waiting) : [];
  return pools.length > 0 && poolsCard({}, pools);
}

function capacityPage({ overview: summary, pools: present }) {
  const pools = allPools(summary, present);
  if (!pools.length) {
    return [card("", "Pools", "Slots that steps draw on", none("No step drew on a pool. Give one ", el("code", "pool=Pool(...)"), " to see its use here.")), loadCard(summary)];
  }
  const drawable = pools.filter((pool) => pool.line).slice(0, POOL_COLORS.length);
  const over = (title, about, field, format, axis, shapes = []) => {
    const x = summary.times.map(localTime);
    const traces = drawable.map((pool, index) => line(x, pool[field], "", POOL_COLORS[index], format, { hovertemplate: "%{text}<extra></extra>" }));
    const yaxis = axis([...drawable.flatMap((pool) => pool[field]), ...shapes.map((shape) => shape.y0)]);
    return card(".half", title, `${about} per ${duration(summary.step)}`, chart(field, `${title} over time`, traces, { xaxis: periodAxis(summary), yaxis, shapes }),
      legend(drawable.map((pool, index) => [named(pool.name), POOL_COLORS[index]])));
  };
  const whole = (values) => ({ dtick: Math.ceil(Math.max(1, ...values) / 5), range: [0, 1.08 * Math.max(1, ...values)] });
  const calls = (amount) => plural(amount, "call");
  const sizes = drawable.flatMap((pool, index) => (pool.now ? [level(poolSize(pool.now), POOL_COLORS[index])] : []));
  return [
    poolsCard(summary, pools),
    drawable.length > 0 && [
      over("Slots in use", "A dotted line is a pool's size. Most at once, over all processes,", "in_use", (slots) => plural(slots, "slot"), whole, sizes),
      over("Waiting line", "Most calls waiting at once", "line", calls, whole),
      over("Waiting for a slot", "Mean wait", "waits", duration, secondsAxis),
      over("Expired while waiting", "Calls that never got a slot,", "expiries", calls, whole),
    ],
    loadCard(summary),
  ];
}
