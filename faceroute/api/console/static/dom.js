// DOM helpers. Strings always become text nodes, and are never parsed as HTML.

const DOUBLE_CLICK_MILLISECONDS = 600;
const BUSY_MESSAGE = "That was not sent, because the last request is still under way. Try again when it has ended.";

export const findElement = (selector, root = document) => root.querySelector(selector);

/** Assigns `properties` to a new `tag` element; a name that starts with "--" sets a CSS custom property. */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element[name] = value;
  }
  setChildren(element, ...children);
  return element;
}

/** Replaces the children of `parent`. Nested arrays in `children` are flattened, and falsy values are omitted. */
export function setChildren(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

export const createMutedText = (...children) => createElement("p", { className: "muted" }, children);
export const createBadge = (statusClass, text) => createElement("span", { className: `badge ${statusClass}` }, text);

/** Wraps user-supplied `text` in <bdi>, so that right-to-left characters cannot reorder the surrounding sentence. */
export const isolateText = (text) => createElement("bdi", {}, text);

export function createSmallButton(text, onclick, properties = {}) {
  return createElement("button", { type: "button", className: "small", onclick, ...properties }, text);
}

/** Makes `button` ignore clicks and taps for `DOUBLE_CLICK_MILLISECONDS`, so that a double click acts only once. */
export function debounceButton(button) {
  button.ariaDisabled = "true";
  setTimeout(() => (button.ariaDisabled = null), DOUBLE_CLICK_MILLISECONDS);
}

function suppressRepeatedClick(event) {
  const button = event.target.closest?.("button");
  const clickCount = event.detail; // 0 for a key press, which is never suppressed.
  if (!button || !clickCount) return;
  if (clickCount > 1 || button.ariaDisabled) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", suppressRepeatedClick, { capture: true });

/** Shows `message` in the .error element of `container`. An empty `message` hides it. */
export function showError(container, message) {
  const errorElement = findElement(".error", container);
  errorElement.textContent = message;
  if (message) errorElement.scrollIntoView({ block: "nearest" });
}

/** Runs the async `action` unless another is running in `container`, and shows any error there. */
export async function runExclusive(container, action) {
  if (container.ariaBusy === "true") return showError(container, BUSY_MESSAGE);
  container.ariaBusy = "true";
  showError(container, "");
  try {
    await action();
  } catch (error) {
    showError(container, error.message);
  } finally {
    container.ariaBusy = "false";
  }
}

/** Passes the result of `fetchData`, or null on an error, to `showData`, unless a later call for `container` has started. */
export async function loadLatest(container, fetchData, showData) {
  const requestToken = Symbol();
  container.latestRequestToken = requestToken;
  try {
    const data = await fetchData();
    if (container.latestRequestToken !== requestToken) return;
    showError(container, "");
    showData(data);
  } catch (error) {
    if (container.latestRequestToken !== requestToken) return;
    showError(container, error.message);
    showData(null);
  }
}
