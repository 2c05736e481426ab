// Formatting of numbers and times.

export const formatInteger = (number) => number.toLocaleString("en");
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatMilliseconds = (milliseconds) => `${milliseconds.toFixed(1)} ms`;
export const formatRateAsRatio = (rate) => `1 in ${formatInteger(Math.round(1 / rate))}`;
export const formatSigned = (number) => number.toLocaleString("en", { signDisplay: "always", maximumFractionDigits: 1 });

/** A `rate` below 1 is never rounded up to 100%. */
export function formatPercent(rate) {
  const roundingMode = rate > 0.999 ? "floor" : "halfExpand";
  return rate.toLocaleString("en", { style: "percent", maximumFractionDigits: 1, roundingMode });
}

// Both use the browser's locale and time zone.
export const formatDateTime = (unixSeconds, timeStyle = "short") =>
  new Date(1000 * unixSeconds).toLocaleString([], { dateStyle: "medium", timeStyle });
export const formatTime = (unixSeconds, timeStyle = "short") => new Date(1000 * unixSeconds).toLocaleTimeString([], { timeStyle });
