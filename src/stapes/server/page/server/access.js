// The field for the API key, which shows only while the server refuses the page's requests.
import { $ } from "../dom.js";
import { recalled, remember } from "../preferences.js";
import { credentials } from "./http.js";

const field = $("key");

export const isLocked = () => !$("access").hidden;
export const hasKey = () => Boolean(credentials.key());

// `connect` makes a request, and calls `unlock` if that succeeds.
export function setUpAccess(connect) {
  field.value = recalled("key", "sessionStorage") ?? recalled("key") ?? "";
  $("remember-key").checked = recalled("key") !== null;
  credentials.key = () => field.value.trim();
  credentials.onRefused = lock;
  $("access").onsubmit = (event) => {
    event.preventDefault();
    connect();
  };
  $("forget-key").onclick = () => {
    remember("key", null);
    remember("key", null, "sessionStorage");
    history.replaceState(null, "", location.pathname);
    location.reload(); // so that nothing of that key's stays on screen
  };
}

function lock() {
  $("access").hidden = false;
  $("key-message").textContent = hasKey()
    ? "That key was not accepted. Check it, and try again."
    : "This server needs an access key. Ask whoever runs it for yours.";
  field.ariaInvalid = hasKey();
}

// Before the user has asked for anything, a missing key is no fault yet.
export function pointAtKey(isFault) {
  if (isFault) field.ariaInvalid = true;
  field.select();
  field.focus();
}

export function unlock() {
  if (isLocked()) {
    remember("key", credentials.key(), "sessionStorage");
    remember("key", $("remember-key").checked ? credentials.key() : null);
  }
  $("access").hidden = true;
  $("forget-key").hidden = !hasKey();
}
