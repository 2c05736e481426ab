// The Subjects view: a paginated list, with actions on each subject.

import * as api from "./api.js";
import { showSubjectAttempts } from "./attempts.js";
import {
  createBadge,
  createElement,
  createMutedText,
  createSmallButton,
  debounceButton,
  findElement,
  isolateText,
  loadLatest,
  runExclusive,
  setChildren,
} from "./dom.js";
import { formatCount, formatDateTime, formatInteger, formatTime } from "./format.js";

const view = findElement("#subjects-view");
const searchForm = findElement("#subject-search");
const tableBody = findElement("tbody", view);
const statusLine = findElement("#subjects-status");
const loadMoreButton = findElement("#load-more");
let nextCursor;
let subjectCount;

searchForm.onsubmit = (event) => {
  event.preventDefault();
  loadPage();
};
searchForm.oninput = () => loadPage();
loadMoreButton.onclick = () => loadPage(nextCursor);

export const onEnter = () => loadPage();

/** Appends the page that follows `cursor`. Without `cursor`, replaces the table with the first page. */
function loadPage(cursor) {
  const filters = { find: searchForm.text.value.trim(), state: searchForm.state.value, after: cursor };
  loadLatest(view, () => api.listSubjects(filters), (page) => {
    if (!cursor) setChildren(tableBody);
    tableBody.append(...(page?.subjects ?? []).map(renderRow));
    nextCursor = page?.next;
    subjectCount = page?.total;
    loadMoreButton.hidden = !nextCursor;
    setChildren(statusLine, page && formatStatus(filters));
  });
}

function formatStatus(filters) {
  if (!subjectCount) return filters.find || filters.state ? "Nobody fits this." : "Nobody is enrolled yet.";
  const countText = formatCount(subjectCount, "subject");
  return nextCursor ? `The first ${formatInteger(tableBody.children.length)} of ${countText}` : countText;
}

function renderRow(subject) {
  const { id } = subject;
  const row = createElement("tr");
  const createActionButton = (label, action, className = "small") =>
    createSmallButton(label, () => runExclusive(view, () => action(subject, row)), { className, ariaLabel: `${label} ${id}` });
  const fieldLines = formatFieldLines(subject.fields).map((line) => createMutedText(line));
  setChildren(
    row,
    createElement("th", { scope: "row" }, isolateText(id)),
    createElement("td", { className: "details" }, subject.name && isolateText(subject.name), fieldLines),
    createElement("td", {}, renderState(subject)),
    createElement("td", {}, formatCount(subject.photos, "photo")),
    createElement("td", { className: "enrolment-time" }, formatDateTime(subject.created)),
    createElement("td", { className: "duplicates" }, subject.look_alikes.map(isolateText)),
    createElement(
      "td",
      { className: "actions" },
      createActionButton("Attempts", () => showSubjectAttempts(id)),
      createActionButton("Edit", editSubject),
      subject.locked_until && createActionButton("Unlock", unlockSubject),
      createActionButton(subject.suspended ? "Resume" : "Suspend", toggleSuspension, "small suspension-toggle"),
      createActionButton("Erase", eraseSubject, "small danger"),
    ),
  );
  return row;
}

function renderState(subject) {
  if (subject.damaged) return createBadge("failure", "damaged");
  if (subject.suspended) return createBadge("failure", "suspended");
  if (subject.needs_photos) return createBadge("warning", "needs photos");
  if (subject.locked_until) return createBadge("failure", `locked until ${formatTime(subject.locked_until)}`);
  if (subject.failed_attempts) return createBadge("success", `active, ${formatCount(subject.failed_attempts, "failure")}`);
  return createBadge("success", "active");
}

function replaceRow(row, subject) {
  const newRow = renderRow(subject);
  row.replaceWith(newRow);
  newRow.querySelectorAll("button").forEach(debounceButton);
  findElement(".suspension-toggle", newRow).focus();
}

async function editSubject(subject, row) {
  const details = await promptForDetails(subject);
  if (details) replaceRow(row, await api.updateDetails(subject.id, details));
}

async function unlockSubject({ id }, row) {
  await api.clearAttempts(id);
  replaceRow(row, await api.getSubject(id));
}

async function toggleSuspension({ id, suspended }, row) {
  const updatedSubject = suspended ? await api.resumeSubject(id) : await api.suspendSubject(id);
  replaceRow(row, updatedSubject);
}

async function eraseSubject({ id }, row) {
  if ((await showDialog(findElement("#erase-dialog"), id)) !== "erase") return;
  const linkedIds = await api.eraseSubject(id);
  row.remove();
  tableBody.querySelectorAll("button").forEach(debounceButton); // The next row is now under the pointer.
  for (const duplicate of tableBody.querySelectorAll(".duplicates bdi")) {
    if (duplicate.textContent === id) duplicate.remove();
  }
  subjectCount--;
  const linkedNotices = linkedIds.map((linkedId) => [" The same face seems to be still enrolled as ", isolateText(linkedId), "."]);
  setChildren(statusLine, isolateText(id), ` was erased. That leaves ${formatCount(subjectCount, "subject")}.`, linkedNotices);
  statusLine.focus();
}

const formatFieldLines = (fields) => Object.entries(fields).map(([name, value]) => `${name}: ${value}`);

/** Shows the modal `dialog` for `subjectId`. Resolves to the value of the button that closes it, or to "" for Escape. */
function showDialog(dialog, subjectId) {
  setChildren(findElement("bdi", dialog), subjectId);
  dialog.returnValue = ""; // Escape does not reset the previous return value.
  dialog.querySelectorAll("button").forEach(debounceButton);
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

/** Returns the request body for the edited name and fields, or null if the operator cancels. */
async function promptForDetails({ id, name, fields }) {
  const form = findElement("#details-dialog form");
  const validateFields = () => {
    const invalidLine = form.fields.value.split("\n").find((line) => line.trim() && !/^[^:]*[^:\s][^:]*:/.test(line));
    form.fields.setCustomValidity(invalidLine ? `Write "${invalidLine}" as a name, a colon and a value.` : "");
  };
  form.displayName.value = name ?? "";
  form.fields.value = formatFieldLines(fields).join("\n");
  form.fields.oninput = validateFields;
  validateFields();
  if ((await showDialog(findElement("#details-dialog"), id)) !== "save") return null;
  // An empty value removes a field, so every existing field starts empty and the entered lines override it.
  const clearedEntries = Object.keys(fields).map((key) => [key, ""]);
  const enteredEntries = [...form.fields.value.matchAll(/^([^:\n]+):(.*)$/gm)].map(([, key, value]) => [key.trim(), value.trim()]);
  return { name: form.displayName.value.trim(), fields: Object.fromEntries([...clearedEntries, ...enteredEntries]) };
}
