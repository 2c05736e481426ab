// The client of the HTTP API. The API key is stored only in this module, so it is discarded when the page unloads.

import { formatTime } from "./format.js";

const REQUEST_TIMEOUT_SECONDS = 30;
// Messages for operators, by error code. They replace the service's messages, which are written for programmers.
const OPERATOR_MESSAGES = {
  unauthorized: "This key is wrong, or has been revoked.",
  forbidden: "This key may not do that.",
  not_found: "The service does not know this page. Reload it.",
  unknown_subject: "No subject is enrolled under this id.",
  subject_suspended: "This subject is suspended. An admin can resume them under Subjects.",
  overloaded: "The service is busy. Try again in a moment.",
  request_entity_too_large: "These files are too large to send together.",
};

let authorization;
let onUnauthorized = () => {};

/** Returns the response and its body as a Blob. Throws an Error with a message for the operator on any failure. */
async function sendRequest(method, path, body, headers = {}) {
  const signal = AbortSignal.timeout(1000 * REQUEST_TIMEOUT_SECONDS);
  let response;
  let content;
  try {
    response = await fetch(`../v1/${path}`, { method, body, headers: { authorization, ...headers }, cache: "no-store", signal });
    content = await response.blob();
  } catch {
    if (!signal.aborted) throw new Error("The service cannot be reached.");
    throw new Error(`The service did not answer within ${REQUEST_TIMEOUT_SECONDS} seconds. It may still have done what you asked.`);
  }
  if (response.ok) return { response, content };
  const message = await formatErrorResponse(response, content);
  if (response.status === 401) onUnauthorized();
  throw new Error(message);
}

async function formatErrorResponse(response, content) {
  // An error response from a proxy in front of the service is not JSON.
  const { code, message } = await content.text().then((text) => JSON.parse(text).error ?? {}).catch(() => ({}));
  if (code === "too_many_attempts") {
    const unlockTime = formatTime(Date.now() / 1000 + Number(response.headers.get("Retry-After")));
    return `${toSentence(message)} It is locked until ${unlockTime}.`;
  }
  if (OPERATOR_MESSAGES[code]) return OPERATOR_MESSAGES[code];
  return message ? toSentence(message) : `The server answered with status ${response.status}.`;
}

const toSentence = (text) => text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");

async function fetchBlob(method, path, body, headers) {
  const { content } = await sendRequest(method, path, body, headers);
  return content;
}

/** Sends any `fields` as a form, in which an array repeats its field and null is omitted. Returns the parsed JSON. */
async function fetchJson(method, path, fields) {
  const body = fields && new FormData();
  for (const [name, values] of Object.entries(fields ?? {})) {
    for (const value of [values ?? []].flat()) body.append(name, value);
  }
  const content = await fetchBlob(method, path, body);
  const text = await content.text();
  return text ? JSON.parse(text) : null;
}

const encodeQuery = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

/** Returns `subjectId`. Throws if a browser would resolve it as a relative path segment. */
function validateSubjectId(subjectId) {
  if (["", ".", ".."].includes(subjectId.trim())) throw new Error('An id cannot be blank, "." or "..".');
  return subjectId;
}

const buildSubjectPath = (subjectId) => `subjects/${encodeURIComponent(validateSubjectId(subjectId))}`;

/** Stores `key`, and returns its name, role and permissions. `onRevoked` is called if a later request gets status 401. */
export async function signIn(key, onRevoked) {
  // A header value is a byte string, so the key is encoded as UTF-8 with one character per byte.
  authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.trim()))}`;
  const caller = await fetchJson("GET", "key");
  onUnauthorized = onRevoked;
  return caller;
}

export const measureQuality = (photo) => fetchJson("POST", "quality", { photo });
export const verifySubject = (probe, subjectId) => fetchJson("POST", "verify", { probe, subject: validateSubjectId(subjectId) });
export const createChallenge = (subjectId) => fetchJson("POST", "challenges", { subject: validateSubjectId(subjectId) });
export const verifyChallengeResponse = (frames, subjectId, challengeId) =>
  fetchJson("POST", "verify", { frame: frames, subject: subjectId, challenge: challengeId });
export const comparePhotos = (probe, reference) => fetchJson("POST", "verify", { probe, reference });
export const identifyProbe = (probe) => fetchJson("POST", "identify", { probe });
export const enrolSubject = (subjectId, photos, replace, name) =>
  fetchJson(replace ? "PUT" : "POST", `${buildSubjectPath(subjectId)}/photos`, { photo: photos, name });
export const sendFeedback = (decisionId, samePerson) => fetchJson("POST", "feedback", { id: decisionId, same_person: samePerson });
export const listSubjects = (filters) => fetchJson("GET", `subjects?${encodeQuery(filters)}`);
export const getSubject = (subjectId) => fetchJson("GET", buildSubjectPath(subjectId));
export const suspendSubject = (subjectId) => fetchJson("POST", `${buildSubjectPath(subjectId)}/suspend`);
export const resumeSubject = (subjectId) => fetchJson("POST", `${buildSubjectPath(subjectId)}/resume`);
export const clearAttempts = (subjectId) => fetchJson("DELETE", `attempts?${encodeQuery({ subject: subjectId })}`);
export const getRouteSummary = (since) => fetchJson("GET", `routes?${encodeQuery({ since })}`);
export const getBundleStatus = () => fetchJson("GET", "bundle");
export const getAuditCsv = (filters) => fetchBlob("GET", `audit.csv?${encodeQuery(filters)}`);

/** Returns the ids of the remaining subjects with the same face. */
export async function eraseSubject(subjectId) {
  const { response } = await sendRequest("DELETE", buildSubjectPath(subjectId));
  return response.headers.get("X-Linked-Subjects")?.split(",").map(decodeURIComponent) ?? [];
}

/** Sets the `name` and `fields` in `details`, and returns the subject. */
export async function updateDetails(subjectId, details) {
  const path = `${buildSubjectPath(subjectId)}/details`;
  const content = await fetchBlob("POST", path, JSON.stringify(details), { "Content-Type": "application/json" });
  return JSON.parse(await content.text());
}

export async function listAuditRows(filters) {
  if (filters.subject) validateSubjectId(filters.subject);
  const content = await fetchBlob("GET", `audit?${encodeQuery(filters)}`);
  const lines = (await content.text()).split("\n").filter(Boolean);
  return lines.map((line) => JSON.parse(line));
}
