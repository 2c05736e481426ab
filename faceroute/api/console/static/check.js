// The Check view: verification, identification, comparison of two photos, and enrolment.

import * as api from "./api.js";
import { stopCamera, toggleCamera } from "./camera.js";
import { recordChallengeResponse } from "./challenge.js";
import { createElement, createMutedText, debounceButton, findElement, runExclusive, setChildren, showError } from "./dom.js";
import { PhotoInput } from "./photo-input.js";
import { showQuality } from "./quality.js";
import { renderEnrolment, renderIdentification, renderVerification } from "./results.js";

const MAX_ENROLMENT_PHOTOS = 30;

const form = findElement("#task");
const outcome = findElement("#outcome");
const listeners = { onChange: resetOutcome, onMeasured: () => showQuality(getTask().inputs) };
// Only Verify and Identify share an input, so that a photo is never carried over into a comparison or an enrolment.
const galleryProbeInput = new PhotoInput("Photo", 1, listeners);
const referenceInput = new PhotoInput("Reference", 1, listeners);
const comparisonProbeInput = new PhotoInput("Probe", 1, listeners);
const enrolmentInput = new PhotoInput("Photos to enrol", MAX_ENROLMENT_PHOTOS, listeners);

// `sendRequest` takes an array of files for each of `inputs`, and the subject id. It returns the rendered result.
const TASKS = {
  verify: {
    question: "Is this the person they claim to be?",
    inputs: [galleryProbeInput],
    hasSubject: true,
    sendRequest: async ([[probe]], subjectId) => renderVerification(await api.verifySubject(probe, subjectId), subjectId),
  },
  identify: {
    question: "Who, among everyone enrolled, is this?",
    inputs: [galleryProbeInput],
    sendRequest: async ([[probe]]) => renderIdentification(await api.identifyProbe(probe)),
  },
  compare: {
    question: "Do two photos show the same person?",
    inputs: [referenceInput, comparisonProbeInput],
    sendRequest: async ([[reference], [probe]]) => renderVerification(await api.comparePhotos(probe, reference)),
  },
  enrol: {
    question: "Add a person, or more photos of one.",
    inputs: [enrolmentInput],
    hasSubject: true,
    sendRequest: ([photos], subjectId) => enrolPhotos(photos, subjectId),
  },
};

const getTask = () => TASKS[form.task.value];
let displayedTask;
// Incremented on every change of task, subject id or photo. A result is shown only if it is unchanged since the request.
let formRevision = 0;

export const onLeave = stopCamera;

form.onsubmit = (event) => {
  event.preventDefault();
  debounceButton(findElement("#submit-task"));
  runTask(async (task, subjectId) => {
    const emptyInput = task.inputs.find((input) => !input.photos.length);
    if (emptyInput) throw new Error(task.inputs.length > 1 ? `Add the ${emptyInput.label.toLowerCase()} first.` : "Add a photo first.");
    return task.sendRequest(task.inputs.map((input) => input.photos), subjectId);
  });
};

findElement("#verify-with-challenge").onclick = () => {
  if (!form.reportValidity()) return;
  galleryProbeInput.removePhotos(galleryProbeInput.photos);
  runTask(async (_, subjectId) => {
    const challenge = await api.createChallenge(subjectId);
    const frames = await recordChallengeResponse(challenge.turns);
    return renderVerification(await api.verifyChallengeResponse(frames, subjectId, challenge.id), subjectId);
  });
};

findElement(".task-selector").onchange = showTask;
form.subject.oninput = resetOutcome;
findElement("#toggle-camera").onclick = () => toggleCamera().catch((error) => showError(form, error.message));
form.ondrop = ({ dataTransfer }) => {
  const { inputs } = getTask();
  if (inputs.length > 1) showError(form, "Drop the photo on Reference or on Probe.");
  else inputs[0].addPhotos([...dataTransfer.files]);
};
showTask();

async function enrolPhotos(photos, subjectId) {
  const insertFileNames = (text) => text.replace(/\bphoto (\d+)/g, (match, number) => photos[number - 1]?.name ?? match);
  let enrolment;
  try {
    enrolment = await api.enrolSubject(subjectId, photos, form.replace.checked, form.displayName.value.trim() || null);
  } catch (error) {
    throw new Error(insertFileNames(error.message));
  }
  // Clear the form, so that nothing is carried over into the next subject's enrolment.
  enrolmentInput.removePhotos(photos);
  form.replace.checked = false;
  if (form.subject.value.trim() === subjectId) {
    form.subject.value = "";
    form.displayName.value = "";
  }
  return renderEnrolment({ ...enrolment, dropped: enrolment.dropped.map(insertFileNames) });
}

/** Calls `getResult` with the task and the subject id, and shows the nodes that it returns unless they are stale. */
function runTask(getResult) {
  runExclusive(form, async () => {
    resetOutcome();
    const task = getTask();
    const requestRevision = formRevision;
    const result = await getResult(task, form.subject.value.trim());
    // An enrolment is stored regardless of later changes to the form, and its result names the subject.
    if (formRevision !== requestRevision && task !== TASKS.enrol) {
      throw new Error("The answer is not shown, because the task, id or photo changed meanwhile.");
    }
    setChildren(outcome, result);
    outcome.scrollIntoView({ block: "nearest" });
  });
}

function showTask() {
  const task = getTask();
  // The id from a verification must not become the id of a new enrolment.
  if (task === TASKS.enrol || displayedTask === TASKS.enrol) form.subject.value = "";
  displayedTask = task;
  setChildren(findElement("#photo-inputs"), task.inputs.map((input) => input.element));
  findElement("#submit-task").textContent = findElement(".task-selector label:has(:checked)").textContent.trim();
  form.subject.disabled = !task.hasSubject;
  findElement("#subject-field").hidden = !task.hasSubject;
  findElement("#enrol-fields").hidden = task !== TASKS.enrol;
  findElement("#verify-with-challenge").hidden = task !== TASKS.verify;
  resetOutcome();
}

/** Replaces the last result with the task's question, so that it is not attributed to another task, id or photo. */
function resetOutcome() {
  formRevision++;
  showError(form, "");
  showQuality(getTask().inputs);
  setChildren(outcome, createElement("h2", {}, getTask().question), createMutedText("The answer appears here."));
}
