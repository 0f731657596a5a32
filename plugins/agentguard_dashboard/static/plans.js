// A plan: what it promised, and its nodes against their predictions.

const PLAN_STATES = { running: "blue", complete: "green", incomplete: "amber", interrupted: "violet" };
const NODE_STATES = { done: "blue", running: "teal", failed: "red", interrupted: "violet" };

function planCard(plan) {
  const { promise, nodes, deadline } = plan;
  // A node that did not run, or cannot fit, must not squeeze the others into a corner.
  const expected = (node) => (node.replayed || ["dropped", "skipped"].includes(node.state) || (node.optional && node.state === "pending") ? null : node.predicted);
  const last = Math.max(plan.seconds, promise?.p95 ?? 0, ...nodes.map((node) => node.start + Math.max(node.seconds ?? 0, expected(node) ?? 0)));
  const near = deadline != null && deadline < 1.6 * last;
  const axis = scale(1.02 * (near ? Math.max(last, deadline) : last), near ? [["deadline", deadline]] : []);
  const lane = (node) => axis.lane(
    { ...node, note: joined([node.optional && "optional", node.after.length && `after ${node.after.join(", ")}`]), title: node.error_type },
    [
      node.seconds != null && axis.bar(node.state === "done" ? "" : ".solid", NODE_STATES[node.state] ?? "grey", node.start, node.start + node.seconds),
      expected(node) != null && axis.bar(".expected", "grey", node.start, node.start + node.predicted),
    ],
    node.replayed ? "replayed" : joined([node.state !== "done" && node.state, node.seconds != null ? duration(node.seconds) : node.predicted != null && `needs ${duration(node.predicted)}`]));
  const interval = promise && `${duration(promise.p5)} to ${duration(promise.p95)}`;
  const total = sum(Object.values(plan.states));
  const about = joined([
    plural(plan.slots, "slot"),
    plan.path_is_predicted && "the critical path is the predicted one",
    nodes.length < total && `the ${nodes.length} most telling of ${number(total)} nodes`,
  ]);
  return card("", `Plan ${plan.name}`, [badge(plan.state, PLAN_STATES[plan.state]), " ", about],
    figures(
      ["ETA at the start", duration(promise?.expected), interval ? `90% within ${interval}` : "a node had no history or expected time"],
      [plan.state === "running" ? "So far" : "Took", duration(plan.seconds),
        promise && plan.seconds > promise.p95 && "past the interval", promise && plan.seconds > promise.p95 && "amber"],
      deadline != null && ["Deadline", duration(deadline), promise && `${percent(promise.chance)} chance at the start`],
      ["Nodes", number(total), joined(Object.entries(plan.states).map(([state, amount]) => `${number(amount)} ${state}`))],
    ),
    axis.ruler, nodes.map(lane),
    promise && axis.lane({ name: "ETA" }, axis.eta(promise.p5, promise.expected, promise.p95), interval),
    outcomeLegend(nodes.filter((node) => node.seconds != null).map((node) => node.state), NODE_STATES,
      [["predicted", "grey", "expected"], promise && ["ETA interval", "green"], near && ["deadline", "red"]]));
}
