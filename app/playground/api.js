// Requests to the server that served this page.

import { stored } from "./storage.js";

const ROOT = new URL("../", import.meta.url);
// How long chunks are read before the browser gets a turn.
const SLICE_MS = 30;

export const CHAT_URL = new URL("v1/chat/completions", ROOT);
export const apiKey = stored("key");
export const hasKey = () => apiKey.get() !== null;

export class Refusal extends Error {
  /** `status` is 0 when there was no answer. `code` is the server's, and `body` is what was posted. */
  constructor(message, status, { code, body } = {}) {
    super(message);
    Object.assign(this, { status, code, body });
  }

  /** The message, for where the page tries again by itself. */
  get reason() {
    return this.message.replace(/ Try again\b.*$/, "");
  }
}

/** A GET, or with a body a POST. Gives the response only if it is a success. */
export async function request(path, body, signal) {
  const headers = hasKey() ? { authorization: `Bearer ${apiKey.get()}` } : {};
  const post = body && {
    method: "POST",
    body: JSON.stringify(body),
    // Behind a proxy that hides the host, `x-playground` shows the server that this is its own page.
    // A browser would not let a page of another origin send it.
    headers: { ...headers, "content-type": "application/json", "x-playground": "1" },
  };
  const response = await fetch(new URL(path, ROOT), { headers, signal, ...post }).catch((error) => {
    throw signal?.aborted ? error : new Refusal("The server can't be reached.", 0);
  });
  if (response.ok) return response;
  // A proxy in front may answer in its own way.
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered ${response.status}.`;
  throw new Refusal(message, response.status, { code: error?.code, body });
}

export const requestJson = async (path, body) => (await request(path, body)).json();

/**
 * The chunks of a stream. An error event throws, and so do `signal` and a stream that ends without [DONE].
 *
 * To await data that has already arrived does not let the browser run. A server that writes faster than the page
 * reads would keep it from painting and from seeing Stop, so the reading is done in slices.
 */
export async function* chunks(response, signal) {
  let sliceEnd = performance.now() + SLICE_MS;
  for await (const data of events(response)) {
    if (performance.now() > sliceEnd) {
      await nextTask();
      sliceEnd = performance.now() + SLICE_MS;
    }
    signal.throwIfAborted();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Refusal("The connection broke before the reply was complete.", 0);
}

/** The data of each server-sent event, for as long as the connection lasts. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) yield line.slice("data:".length).trim();
  }
}

/** A message, because a timer would wait a second in a tab that is not in front. */
function nextTask() {
  const { port1, port2 } = new MessageChannel();
  port2.postMessage(null);
  return new Promise((resolve) => (port1.onmessage = resolve)).then(() => port1.close());
}
