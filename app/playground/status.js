// Whether the server is ready, and the key that it may need.

import { apiKey, hasKey, Refusal, request, requestJson } from "./api.js";
import { byId } from "./dom.js";
import { maySee, useCards } from "./model.js";

const RETRY_MS = 2000;
const WATCH_MS = 5000;
const PROBE_TIMEOUT_MS = 10_000;
let retry;
let isReady = false;

/** Has the event "back" when a check succeeds after one that failed. */
export const server = new EventTarget();

/** Reads the model's cards, and shows the status. Unless a key is missing, it tries until the server is ready. */
export async function checkServer() {
  clearTimeout(retry);
  try {
    const description = useCards((await requestJson("v1/models")).data);
    byId("change-key").hidden = !hasKey();
    // An engine that is paused or asleep still lists its models.
    const refusal = await whyNotReady();
    if (refusal) throw refusal;
    show(description, true);
  } catch (error) {
    if (error.status === 401) {
      show("An API key is needed.", false);
      askForKey(hasKey() ? "The server did not accept that key." : "");
    } else {
      showFailure(error);
    }
  }
}

/** Brings the status up to date, and gives the refusal of a server that is not ready. Probes are not logged. */
export async function checkReadiness() {
  const refusal = await whyNotReady();
  if (refusal) showFailure(refusal);
  else if (!isReady) checkServer();
  return refusal;
}

/** A proxy that doesn't pass the probe on says nothing about the server. */
async function whyNotReady() {
  try {
    await (await request("ready", null, AbortSignal.timeout(PROBE_TIMEOUT_MS))).text();
  } catch (error) {
    if (error.name === "TimeoutError") return new Refusal("The server does not answer.", 0);
    if (error.status === 0 || error.status >= 500) return error;
  }
  return null;
}

function showFailure(error) {
  show(error.reason ?? error.message, false);
  clearTimeout(retry);
  retry = setTimeout(checkServer, RETRY_MS);
}

function show(text, ready) {
  const status = byId("status");
  // Writing the same words again would make a screen reader repeat them.
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("ready", ready);
  byId("add-image").hidden = !maySee();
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

setInterval(() => isReady && !document.hidden && checkReadiness(), WATCH_MS);

// Adapters come and go while the server runs.
window.onfocus = byId("adapter").onfocus = () => isReady && checkServer();
