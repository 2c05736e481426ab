// Rendering of a decision's steps: each route that ran, with its score, threshold and outcome.

import { getSeriesColour, renderBar } from "./charts.js";
import { createBadge, createElement, createMutedText } from "./dom.js";
import { formatMilliseconds, formatSigned } from "./format.js";

const ROUTE_DESCRIPTIONS = {
  pca: "eigenfaces",
  lda: "LDA on texture",
  ilda: "incremental LDA",
  tiny: "the small network",
  dcnn: "SFace with an SVM",
  fusion: "several routes fused",
};
const OUTCOME_BADGES = { match: ["success", "accepted"], no_match: ["failure", "rejected"], handed_on: ["warning", "handed on"] };

/** `steps` is undefined for a key that may not see scores. */
export function renderSteps(steps) {
  if (!steps) return createMutedText("Routes and scores are shown only to keys that were granted scores.");
  if (!steps.length) return null;
  return [
    createElement(
      "div",
      {},
      createElement("h3", {}, "Route taken"),
      createMutedText(`From the quality of both sides, the selector expected the cheapest safe answer by starting at ${steps[0].route}.`),
    ),
    createElement("ol", { className: "steps" }, steps.map(renderStep)),
  ];
}

function renderStep({ route, score, threshold, llr, outcome, milliseconds }) {
  const maxScore = Math.max(score, 2 * (threshold ?? score), 1);
  const details = [ROUTE_DESCRIPTIONS[route], formatMilliseconds(milliseconds), `LLR ${formatSigned(llr)}`].filter(Boolean).join(" · ");
  return createElement(
    "li",
    { "--colour": getSeriesColour(route) },
    createElement("div", { className: "row" }, createElement("strong", {}, route), createMutedText(details), createBadge(...OUTCOME_BADGES[outcome])),
    renderBar(score / maxScore, { marker: threshold && threshold / maxScore }),
    createMutedText(explainScore(score, threshold, outcome)),
  );
}

function explainScore(score, threshold, outcome) {
  const scoreText = `${Math.abs(score).toFixed(1)} deviations ${score < 0 ? "below" : "above"} strangers`;
  const thresholdText = threshold === null ? "this route may not accept at this rate" : `a match needs ${threshold.toFixed(1)} above`;
  const escalationText = outcome === "handed_on" ? " Too unsure to reject, so a stronger route looked." : "";
  return `${scoreText}; ${thresholdText}.${escalationText}`;
}
