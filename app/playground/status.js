// Whether the server is ready, and the key that it may need.

import { apiKey, hasKey, requestJson } from "./api.js";
import { byId } from "./dom.js";
import { useCards } from "./model.js";

const RETRY_MS = 2000;
let retry;
let isReady = false;

/** Has the event "back" when a check succeeds after one that failed. */
export const server = new EventTarget();

export async function checkServer() {
  clearTimeout(retry);
  try {
    show(useCards((await requestJson("v1/models")).data), true);
    byId("change-key").hidden = !hasKey();
  } catch (error) {
    if (error.status === 401) {
      show("An API key is needed.", false);
      askForKey(hasKey() ? "The server did not accept that key." : "");
    } else {
      show(error.message.replace(/ Try again\.$/, ""), false);
      clearTimeout(retry);
      retry = setTimeout(checkServer, RETRY_MS);
    }
  }
}

function show(text, ready) {
  const status = byId("status");
  // Writing the same words again would make a screen reader repeat them.
  if (status.textContent !== text) status.textContent = status.title = text;
  status.classList.toggle("ready", ready);
  if (ready && !isReady) server.dispatchEvent(new Event("back"));
  isReady = ready;
}

function askForKey(problem) {
  byId("change-key").hidden = false;
  byId("key-problem").textContent = problem;
  byId("key-dialog").showModal();
}

byId("change-key").onclick = () => askForKey("");
byId("key-cancel").onclick = () => {
  byId("key").value = "";
  byId("key-dialog").close();
};
byId("key").form.onsubmit = () => {
  apiKey.set(byId("key").value.trim());
  byId("key").value = "";
  checkServer();
};

// Adapters come and go while the server runs.
window.onfocus = byId("adapter").onfocus = () => isReady && checkServer();
