// Sign-in, and navigation between the views. A view's module can export the hooks `onEnter` and `onLeave`.

import * as api from "./api.js";
import * as attempts from "./attempts.js";
import * as check from "./check.js";
import { findElement, runExclusive, showError } from "./dom.js";
import * as routes from "./routes.js";
import * as subjects from "./subjects.js";

const VIEWS_BY_HASH = { "#check": check, "#subjects": subjects, "#attempts": attempts, "#routes": routes };
const REVOKED_HASH = "#revoked";

const signInForm = findElement("#sign-in");
let currentView;

if (location.hash === REVOKED_HASH) {
  history.replaceState(null, "", location.pathname);
  showError(signInForm, "You were signed out, because the key has been revoked.");
}

signInForm.onsubmit = (event) => {
  event.preventDefault();
  runExclusive(signInForm, async () => startSession(await api.signIn(findElement("#key").value, handleRevokedKey)));
};
findElement("#sign-out").onclick = () => location.reload();

// By default the browser navigates to a file that is dropped outside a drop zone, which would discard the key.
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => event.preventDefault());

/** Signs out by reloading, which also clears every name and photo from the page. */
function handleRevokedKey() {
  history.replaceState(null, "", REVOKED_HASH);
  location.reload();
}

function startSession({ name, role, scores, liveness }) {
  if (role === "edge") throw new Error("This is a door's key, which only `faceroute edge` can use. Sign in with a verify or an admin key.");
  signInForm.remove();
  // This is for usability only. The service enforces the key's permissions.
  if (role !== "admin") removeElements("[data-admin]");
  if (!scores) removeElements("[data-scores]");
  if (liveness === "challenge") removeElements("[data-photo]");
  findElement("#caller").textContent = `${name} (${role})`;
  findElement("nav").hidden = false;
  findElement("#account").hidden = false;
  addEventListener("hashchange", showView);
  showView();
  findElement("nav [aria-current=page]").focus();
}

function removeElements(selector) {
  document.querySelectorAll(selector).forEach((element) => element.remove());
}

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const activeLink = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === activeLink ? "page" : null;
    findElement(`${link.hash}-view`).hidden = link !== activeLink;
  }
  currentView?.onLeave?.();
  currentView = VIEWS_BY_HASH[activeLink.hash];
  currentView.onEnter?.();
}
