// Numbers for reading.

export const MISSING = "–";
const isMissing = (value) => value === null || value === undefined;

export function number(value) {
  if (isMissing(value)) return MISSING;
  const size = Math.abs(value);
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  if (size > 0 && size < 0.001) return value.toExponential(1);
  return String(Number(value.toPrecision(3)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const percent = (share) => (isMissing(share) ? MISSING : `${number(100 * share)}%`);
export const seconds = (value) => (isMissing(value) ? MISSING : `${number(value)} s`);
export const count = (times, noun) => `${times.toLocaleString("en")} ${noun}${times === 1 ? "" : "s"}`;
export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

export function ago(elapsed) {
  const [length, unit] =
    [
      [86400, "day"],
      [3600, "hour"],
      [60, "minute"],
    ].find(([size]) => elapsed >= size) ?? [];
  return length ? `${count(Math.floor(elapsed / length), unit)} ago` : "just now";
}
