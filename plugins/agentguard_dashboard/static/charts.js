// Plotly reads markup in its labels, so no text of a user's is ever given to it.

const charts = new Map();
const color = (name, alpha = "") => {
  const value = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  return (value.length === 4 ? value.replace(/\w/g, "$&$&") : value) + alpha;
};

let library;

/** The library takes a moment to start, so it does so only when a chart needs it, and after the text is on screen. */
async function loadLibrary() {
  if (document.readyState === "loading") await new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
  if (window.Plotly) return;
  await new Promise((resolve, reject) => {
    const script = el("script", { src: document.getElementById("chart-library").href });
    script.addEventListener("load", resolve);
    script.addEventListener("error", () => reject(new Error("The charts could not be loaded. Reload the page.")));
    document.head.append(script);
  });
}

/** Return a chart's element, which `drawCharts` fills. A refresh keeps the one on the page, and so its zoom. */
function chart(id, label, traces, layout = {}, kind = "") {
  charts.set(id, { ...charts.get(id), traces, layout });
  return el(`.chart${kind}`, { role: "img", "aria-label": label, "data-key": id });
}

async function drawCharts() {
  if (charts.size) await (library ??= loadLibrary());
  for (const [id, entry] of charts) {
    const { traces, layout } = entry;
    const element = document.querySelector(`.chart[data-key="${id}"]`);
    if (entry.element && entry.element !== element) Plotly.purge(entry.element);
    entry.element = element;
    if (!element) {
      charts.delete(id);
      continue;
    }
    const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, automargin: true };
    const whole = {
      margin: { l: 10, r: 10, t: 10, b: 10 },
      font: { family: "system-ui, sans-serif", size: 11.5, color: color("soft") },
      hoverlabel: { bgcolor: color("card"), bordercolor: color("line"), font: { color: color("ink") } },
      paper_bgcolor: color("card"),
      plot_bgcolor: color("card"),
      showlegend: false,
      hovermode: "x unified",
      uirevision: location.hash,
      ...layout,
      xaxis: { ...axis, showgrid: false, showline: true, tickangle: 0, nticks: element.clientWidth < 420 ? 4 : 8, ...layout.xaxis },
      yaxis: { ...axis, rangemode: "tozero", fixedrange: true, ticklabelstandoff: 6, ...layout.yaxis },
    };
    await Plotly.react(element, traces, whole, { displayModeBar: false, responsive: true, showTips: false });
  }
}

function line(x, y, name, hue, format, more = {}) {
  const hover = { text: y.map(format), hovertemplate: `${name}: %{text}<extra></extra>` };
  const look = { mode: "lines+markers", marker: { size: 4 }, line: { color: color(hue), width: 2 } };
  return { x, y, name, ...hover, ...look, ...more };
}

const bars = (x, y, name, fill, format, more = {}) =>
  line(x, y, name, "grey", format, { type: "bar", textposition: "none", marker: { color: fill }, ...more });

const level = (y, hue, more = {}) => ({
  type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: color(hue), width: 1.5, dash: "dot" }, ...more,
});

/** An axis over the buckets of a period, the same for all its charts. */
const periodAxis = ({ times: starts, step }) => ({ range: [starts[0] - step / 2, starts.at(-1) + step / 2].map(localTime) });

/** Round steps from zero, in whichever unit suits the largest. */
function secondTicks(largest, most = 4) {
  const [size] = unitOf(largest);
  const power = 10 ** Math.floor(Math.log10(largest / size / most));
  const step = size * power * [1, 2, 5, 10].find((factor) => largest / (size * power * factor) <= most + 1);
  return Array.from({ length: Math.floor(largest / step) + 1 }, (_, index) => index * step);
}

function secondsAxis(values) {
  const largest = Math.max(...values) || 1;
  const [size, unit] = unitOf(largest);
  const tickvals = secondTicks(largest * 1.08);
  return { tickvals, ticktext: tickvals.map((tick) => `${short(tick / size)} ${unit}`), range: [0, largest * 1.08] };
}

const ROUND_SECONDS = [1e-6, 1e-5, 1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 120, 600, 1800, 7200, 28800, 172800, 864000];

function logSecondsAxis(values) {
  const positive = values.filter((value) => value > 0);
  const [low, high] = positive.length ? [Math.min(...positive) / 1.4, Math.max(...positive) * 1.4] : [0.001, 1];
  let tickvals = ROUND_SECONDS.filter((tick) => tick >= low && tick <= high);
  if (tickvals.length < 3) tickvals = secondTicks(high, 6).filter((tick) => tick >= low);
  if (tickvals.length > 7) tickvals = tickvals.filter((_, index) => index % 2);
  return { type: "log", range: [low, high].map(Math.log10), tickvals, ticktext: tickvals.map(duration) };
}
