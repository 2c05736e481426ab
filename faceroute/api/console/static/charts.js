// Bar charts, drawn with CSS. Lengths are fractions of the full bar, from 0 to 1.

import { createElement } from "./dom.js";

// The routes use the Okabe-Ito palette, whose colours remain distinguishable with colour blindness.
const SERIES_COLOURS = {
  pca: "#56b4e9",
  lda: "#e69f00",
  ilda: "#009e73",
  tiny: "#0072b2",
  dcnn: "#cc79a7",
  fusion: "#d55e00",
  identification: "#7a5fd0",
};
const DEFAULT_COLOUR = "#8791a3";

export const getSeriesColour = (name) => SERIES_COLOURS[name] ?? DEFAULT_COLOUR;

const toCssPercent = (fraction) => `${100 * Math.min(1, Math.max(0, fraction))}%`;

function renderSegment(className, from, to = from) {
  return createElement("span", { className, "--from": toCssPercent(from), "--to": toCssPercent(to) });
}

/** `marker` is an optional position on the bar, and `interval` an optional [low, high] range. */
export function renderBar(length, { marker, interval } = {}) {
  return createElement(
    "span",
    { className: "track" },
    renderSegment("fill", 0, length),
    marker && renderSegment("marker", marker),
    interval && renderSegment("interval", ...interval),
  );
}

/** Each of `columns` is an array of [series name, count]. A column whose sum is `maxCount` has the full height. */
export function renderStackedColumns(columns, maxCount) {
  const renderBlock = ([name, count]) =>
    createElement("span", { title: `${name}: ${count}`, "--height": toCssPercent(count / maxCount), "--colour": getSeriesColour(name) });
  return columns.map((column) => createElement("div", {}, column.map(renderBlock)));
}
