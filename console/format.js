// Numbers, times and messages as people read them.

const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const TWO_DECIMALS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const LONGEST_GIST = 240;

/** @param {number} value */
export const rounded = (value) => (value < 1 ? TWO_DECIMALS : THREE_DIGITS).format(value);

/** @param {number} value */
export const count = (value) => value.toLocaleString("en");

/** Such as "1 call". @param {number} value @param {string} noun */
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** The line of a message that says most: the first, but the last of a Python traceback. @param {string} message */
export function gist(message) {
  const line = message.trim().split("\n").at(message.startsWith("Traceback") ? -1 : 0) ?? "";
  return line.length > LONGEST_GIST ? `${line.slice(0, LONGEST_GIST)}…` : line;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${rounded(seconds * 1000)} ms`;
  return seconds < 60 ? `${rounded(seconds)} s` : age(seconds);
}

/** @param {number} seconds */
export function age(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86_400)} d`;
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${rounded(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The local time of day, or the date if it is not today. @param {string | number} time */
export function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toTimeString().slice(0, 8) : date.toLocaleDateString("en", { month: "short", day: "numeric" });
}
