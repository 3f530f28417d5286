// Elements and numbers. Everything from the run enters the page through text nodes, never as markup.

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

// Diagnoses quote code in backticks.
function prose(text) {
  const parts = text.split("`");
  if (parts.length % 2 === 0) return [text];
  return parts.map((part, index) => (index % 2 ? element("code", "", part) : part));
}

const whole = (value) => Math.round(value).toLocaleString("en-US");
const digits = (value, most = 3) => value.toLocaleString("en-US", { maximumSignificantDigits: most });
const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });

const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const moment = (seconds) => new Date(seconds * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });

function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, Math.abs(value))) / 10));
  const scaled = value / 1024 ** power;
  return `${digits(scaled, scaled >= 1000 ? 4 : 3)} ${units[power]}`;
}

function duration(seconds) {
  if (seconds === 0) return "0";
  if (seconds < 1) return `${digits(seconds * 1000)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  if (seconds < 7200) return `${digits(seconds / 60)} min`;
  return seconds < 172800 ? `${digits(seconds / 3600)} h` : `${digits(seconds / 86400)} days`;
}

function rankList(ranks) {
  const starts = ranks.filter((rank) => !ranks.includes(rank - 1));
  const ends = ranks.filter((rank) => !ranks.includes(rank + 1));
  const spans = starts.map((start, index) => (start === ends[index] ? start : `${start}–${ends[index]}`));
  return `${ranks.length === 1 ? "rank" : "ranks"} ${spans.join(", ")}`;
}

const shape = (sizes) => (sizes == null ? "–" : `(${sizes.join(", ")}${sizes.length === 1 ? "," : ""})`);
