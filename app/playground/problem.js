// The line above the composer, which says why the last action failed.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { checkServer, server } from "./status.js";

let shown = null;

/** `action`, with whatever it throws shown. */
export const reporting = (action) => async (argument) => {
  show(null);
  try {
    await action(argument);
  } catch (error) {
    show(error);
    if (error instanceof Refusal) checkServer();
  }
};

function show(error) {
  shown = error;
  byId("problem").textContent = error?.message ?? "";
}

// A fault of the request itself stays.
server.addEventListener("back", () => {
  if (shown?.status === 0 || shown?.status === 401 || shown?.status >= 500) show(null);
});
