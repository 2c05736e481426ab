// The Attempts view: the audit trail, with the time, subject, outcome and API key of each row.

import * as api from "./api.js";
import { createBadge, createElement, findElement, isolateText, loadLatest, runExclusive, setChildren } from "./dom.js";
import { formatCount, formatDateTime } from "./format.js";

const MAX_ROW_COUNT = 200;
// The status class and the label of each outcome's badge.
const OUTCOME_BADGES = {
  match: ["success", "Match"],
  no_match: ["failure", "No match"],
  identified: ["success", "Identified"],
  unknown: ["failure", "Unknown"],
  retake: ["warning", "Retake"],
  refused: ["failure", "Refused"],
  enrolled: ["neutral", "Enrolled"],
  described: ["neutral", "Details changed"],
  suspended: ["neutral", "Suspended"],
  resumed: ["neutral", "Resumed"],
  unlocked: ["neutral", "Unlocked"],
  erased: ["neutral", "Erased"],
  key_created: ["neutral", "Key created"],
  key_revoked: ["neutral", "Key revoked"],
  master_key_changed: ["neutral", "Master key changed"],
  restored: ["neutral", "Backup restored"],
};

const view = findElement("#attempts-view");
const form = findElement("form", view);

for (const [value, [, label]] of Object.entries(OUTCOME_BADGES)) form.decision.append(createElement("option", { value }, label));
form.onchange = loadRows;
form.onsubmit = (event) => {
  event.preventDefault();
  loadRows();
};
findElement("#export").onclick = () => runExclusive(view, downloadCsv);

export const onEnter = loadRows;

/** Navigates to this view, filtered to `subjectId`. */
export function showSubjectAttempts(subjectId) {
  form.reset();
  form.subject.value = subjectId;
  location.hash = "#attempts";
}

async function downloadCsv() {
  const href = URL.createObjectURL(await api.getAuditCsv(getFilters()));
  createElement("a", { href, download: "attempts.csv" }).click();
  URL.revokeObjectURL(href);
}

function getFilters() {
  // The value of a datetime-local input has no time zone, so Date parses it as local time.
  const toUnixSeconds = (input) => input.value && new Date(input.value).getTime() / 1000;
  return {
    subject: form.subject.value.trim(),
    decision: form.decision.value,
    since: toUnixSeconds(form.since),
    until: toUnixSeconds(form.until),
  };
}

function loadRows() {
  loadLatest(view, () => api.listAuditRows({ ...getFilters(), latest: MAX_ROW_COUNT }), (rows) => {
    setChildren(findElement("tbody", view), rows?.map(renderRow));
    setChildren(findElement("#attempts-status"), rows && formatStatus(rows.length));
  });
}

function formatStatus(rowCount) {
  const countText = rowCount === MAX_ROW_COUNT ? `The latest ${MAX_ROW_COUNT}; the export has them all` : formatCount(rowCount, "row");
  return `${countText}. Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
}

function renderRow(row) {
  return createElement(
    "tr",
    {},
    createElement("td", { className: "timestamp" }, formatDateTime(row.time, "medium")),
    createElement("th", { scope: "row" }, row.subject && isolateText(row.subject)),
    createElement("td", {}, createBadge(...(OUTCOME_BADGES[row.decision] ?? ["neutral", row.decision]))),
    createElement("td", { className: "key-name" }, row.key),
    createElement("td", { className: "remark muted" }, formatRemark(row)),
  );
}

function formatRemark({ subject, reasons, searched, route }) {
  if (reasons.length) return reasons.join("; ");
  if (!route) return null;
  return !subject && searched === null ? "two photos" : `by ${route}`;
}
