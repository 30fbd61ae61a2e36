// The line above the composer, which says why the last action failed.

import { Refusal } from "./api.js";
import { byId } from "./dom.js";
import { checkServer, server } from "./status.js";

const PART = /messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/g;
let shown = null;

/** `action`, with whatever it throws shown. */
export const reporting = (action) => async (argument) => {
  showProblem(null);
  try {
    await action(argument);
  } catch (error) {
    showProblem(error);
    if (error instanceof Refusal) checkServer();
  }
};

export function showProblem(error) {
  shown = error;
  byId("problem").textContent = error?.body ? withFileNames(error) : (error?.message ?? "");
}

/** The server knows an image by its place in the request, and the user by its file. */
function withFileNames({ message, status, body: { messages = [] } }) {
  const named = message.replace(PART, (place, turn, part) => messages[turn]?.content[part]?.name ?? place);
  if (status !== 413) return named;
  const imagesIn = (some) => some.flatMap(({ content }) => content).filter((part) => part?.url);
  const list = (images) => images.map(({ name, size }) => `${name} (${inUnits(size)})`).join(", ");
  const attached = imagesIn(messages.slice(-1));
  const earlier = imagesIn(messages.slice(0, -1));
  const sentences = [
    named.replace(/(\d+) bytes/, (_, size) => inUnits(size)),
    attached.length && `Remove or shrink an image: ${list(attached)}.`,
    earlier.length && `A new chat would leave out ${list(earlier)}.`,
    attached.length + earlier.length && "An image is a third larger in a request.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function inUnits(bytes) {
  return bytes < 2 ** 20 ? `${Math.ceil(bytes / 2 ** 10)} KiB` : `${Number((bytes / 2 ** 20).toFixed(1))} MiB`;
}

// A fault of the request itself stays.
server.addEventListener("back", () => {
  if (shown?.status === 0 || shown?.status === 401 || shown?.status >= 500) showProblem(null);
});
