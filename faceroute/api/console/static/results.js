// Rendering of verification, identification and enrolment results.

import * as api from "./api.js";
import { createElement, createMutedText, createSmallButton, isolateText, runExclusive, setChildren } from "./dom.js";
import { formatCount, formatMilliseconds, formatRateAsRatio, formatSigned } from "./format.js";
import { renderSteps } from "./steps.js";

/** `subjectId` is undefined for a comparison of two photos. */
export function renderVerification(result, subjectId) {
  if (result.decision === "retake") return renderRetake(result);
  const claim = subjectId ? isolateText(subjectId) : "the person in the reference";
  const details = [
    `False-match rate ${formatRateAsRatio(result.fmr)}`,
    result.milliseconds && formatMilliseconds(result.milliseconds),
    result.treatments.length > 0 && `after ${result.treatments.join(", ")}`,
  ];
  const decision =
    result.decision === "match"
      ? renderDecision("success", "Match", ["This is ", claim, "."], details)
      : renderDecision("failure", "No match", ["This could not be shown to be ", claim, "."], details);
  return [decision, renderSteps(result.steps), renderFeedbackButtons(result.id)];
}

export function renderIdentification(result) {
  if (result.decision === "retake") return renderRetake(result);
  const details = [
    `False identifications ${formatRateAsRatio(result.rate)} searches`,
    result.route && `by ${result.route}`,
    typeof result.llr === "number" && `LLR ${formatSigned(result.llr)}`,
    result.milliseconds && formatMilliseconds(result.milliseconds),
  ];
  const decision =
    result.decision === "identified"
      ? renderDecision("success", "Identified", ["This is ", isolateText(result.subject), "."], details)
      : renderDecision("failure", "Unknown", explainUnknownResult(result), details);
  return [
    decision,
    result.extrapolated && renderWarning("The rate is extrapolated: this search needs more than the bundle has evidence for."),
  ];
}

export function renderEnrolment({ subject, added, duplicates, dropped, look_alikes: duplicateSubjectIds }) {
  const summary = [isolateText(subject.id), ` now has ${formatCount(subject.photos, "photo")}.`];
  const details = [`${formatCount(added, "photo")} added`, duplicates && `${duplicates} already there`];
  return [
    renderDecision("success", "Enrolled", summary, details),
    dropped.length > 0 && [createElement("h3", {}, "Left out"), renderReasons(dropped)],
    duplicateSubjectIds.map((id) => renderWarning("This face seems to be enrolled as ", isolateText(id), " too.")),
  ];
}

function explainUnknownResult({ searched, reasons }) {
  if (!searched) return "Nobody is enrolled yet.";
  if (reasons.length) return `Nobody may pass: ${reasons.join("; ")}.`;
  return "This could not be shown to be anyone who may pass.";
}

const renderRetake = ({ reasons }) => [renderDecision("warning", "Retake", "Nothing could be decided.", []), renderReasons(reasons)];
const renderReasons = (reasons) => createElement("ul", { className: "reasons" }, reasons.map((reason) => createElement("li", {}, reason)));
const renderWarning = (...children) => createElement("p", { className: "notice warning" }, children);

function renderDecision(statusClass, title, summary, details) {
  return createElement(
    "div",
    { className: `decision ${statusClass}` },
    createElement("h2", {}, title),
    createElement("p", {}, summary),
    createMutedText(details.filter(Boolean).join(" · ")),
  );
}

/** Buttons that report the decision's ground truth, which is the only source of the accuracy in the Routes view. */
function renderFeedbackButtons(decisionId) {
  const prompt = createMutedText("Do you know the truth?");
  const row = createElement("div", { className: "row" });
  const createFeedbackButton = (label, samePerson) =>
    createSmallButton(label, () =>
      runExclusive(row, async () => {
        await api.sendFeedback(decisionId, samePerson);
        setChildren(prompt, `Recorded: ${label.toLowerCase()}.`);
      }),
    );
  const buttons = [createFeedbackButton("Same person", true), createFeedbackButton("Different people", false)];
  setChildren(row, prompt, buttons, createElement("p", { className: "error" }));
  return row;
}
