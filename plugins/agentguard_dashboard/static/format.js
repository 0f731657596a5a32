// Numbers and times, as a person reads them.

const NONE = "–";
const number = (value) => value.toLocaleString("en");
const short = (value) => number(value < 1000 ? Number(value.toPrecision(3)) : Math.round(value));
const plural = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const times = (ratio) => `${ratio < 10 ? ratio.toFixed(1) : number(Math.round(ratio))}×`;

const UNITS = [[172800, 86400, "d"], [7200, 3600, "h"], [120, 60, "min"], [1, 1, "s"], [0, 0.001, "ms"]];
const unitOf = (seconds) => UNITS.find(([from]) => seconds >= from).slice(1);

function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds <= 0) return "0\u00a0s";
  const [size, unit] = unitOf(seconds);
  return `${short(seconds / size)}\u00a0${unit}`;
}

function percent(share) {
  if (share == null || Number.isNaN(share)) return NONE;
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(share * 100).toFixed(share === 0 || share === 1 ? 0 : 1)}%`;
}

/** Local time as YYYY-MM-DD HH:MM:SS.mmm, which is also what the charts take. */
function localTime(unixTime) {
  const offset = new Date(unixTime * 1000).getTimezoneOffset() * 60;
  return new Date((unixTime - offset) * 1000).toISOString().slice(0, -1).replace("T", " ");
}

const moment = (unixTime) => (unixTime == null ? NONE : localTime(unixTime).slice(0, 16));
const tokens = (amount) => (amount == null ? NONE : number(Math.round(amount)));
const dollars = (amount) => (amount == null ? NONE : `$${amount.toLocaleString("en", amount >= 0.1 || !amount ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { maximumSignificantDigits: 2 })}`);
const stageName = (name) => name || "(outside any budget)";
const joined = (parts) => parts.filter(Boolean).join(" · ");
