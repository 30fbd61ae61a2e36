// Which model is served, whether it is ready, and the key that it may need.

import { hasKey, requestJson, setKey } from "./api.js";
import { byId } from "./dom.js";

const RETRY_MS = 2000;
let retry;

export let modelName;

export async function checkServer() {
  clearTimeout(retry);
  try {
    const [model] = (await requestJson("v1/models")).data;
    modelName = model.id;
    show(`${model.id} · ${model.family} · ${model.max_model_len.toLocaleString("en")} tokens`, true);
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
}

function askForKey(problem) {
  byId("change-key").hidden = false;
  byId("key-problem").textContent = problem;
  byId("key-dialog").showModal();
}

byId("change-key").onclick = () => askForKey("");
byId("key").form.onsubmit = () => {
  setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("problem").textContent = "";
  checkServer();
};
