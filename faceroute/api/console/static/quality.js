// Cards that show a photo's quality measures.

import { renderBar } from "./charts.js";
import { createElement, createMutedText, findElement, setChildren } from "./dom.js";

// `maxValue` is the value that fills the measure's bar.
const MAIN_MEASURES = {
  recognisability: { label: "Recognisability", decimals: 2, unit: "", maxValue: 1 },
  pose: { label: "Pose", decimals: 0, unit: "°", maxValue: 90 },
  entropy: { label: "Entropy", decimals: 1, unit: " bits", maxValue: 8 },
  contrast: { label: "Contrast", decimals: 2, unit: "", maxValue: 1 },
  sharpness: { label: "Sharpness", decimals: 2, unit: "", maxValue: 0.4 },
  exposure: { label: "Exposure", decimals: 2, unit: "", maxValue: 1 },
  eye_distance: { label: "Eye distance", decimals: 0, unit: " px", maxValue: 120 },
};

/** Shows a card for the last photo of each of `photoInputs`, if its quality has been measured. */
export function showQuality(photoInputs) {
  const measuredInputs = photoInputs.filter((input) => input.entries.at(-1)?.quality);
  setChildren(findElement("#quality"), measuredInputs.map((input) => renderCard(input.label, input.entries.at(-1))));
}

function renderCard(inputLabel, { file, quality }) {
  const mainMeasures = Object.entries(MAIN_MEASURES).map(([name, { label, decimals, unit, maxValue }]) =>
    renderMeasure(label, quality[name].toFixed(decimals) + unit, renderBar(quality[name] / maxValue)),
  );
  const otherMeasures = Object.entries(quality)
    .filter(([name]) => !(name in MAIN_MEASURES))
    .map(([name, value]) => renderMeasure(name.replaceAll("_", " "), value.toFixed(2)));
  const title = createElement("h2", {}, `Quality: ${inputLabel.toLowerCase()}`);
  const summary = createElement("summary", { className: "muted" }, "Other measures");
  return createElement(
    "section",
    { className: "card" },
    createElement("div", { className: "row" }, title, createMutedText(file.name)),
    createElement("dl", { className: "measures" }, mainMeasures),
    createElement("details", {}, summary, createElement("dl", { className: "measures" }, otherMeasures)),
  );
}

function renderMeasure(label, value, bar) {
  return createElement("div", {}, createElement("dt", { className: "muted" }, label), createElement("dd", {}, value), bar);
}
