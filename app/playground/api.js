// Requests to the server that served this page.

const ROOT = new URL("../", import.meta.url);
// Servers behind different path prefixes of one host have different keys.
const KEY = `prefrontal-key ${ROOT.pathname}`;

export const CHAT_URL = new URL("v1/chat/completions", ROOT);
export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export class Refusal extends Error {
  /** `status` is 0 when there was no answer. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A GET, or with a body a POST. Gives the response only if it is a success. */
export async function request(path, body, signal) {
  const headers = hasKey() ? { authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const post = body && {
    method: "POST",
    body: JSON.stringify(body),
    headers: { ...headers, "content-type": "application/json" },
  };
  const response = await fetch(new URL(path, ROOT), { headers, signal, ...post }).catch((error) => {
    throw signal?.aborted ? error : new Refusal("The server can't be reached.", 0);
  });
  if (response.ok) return response;
  // A proxy in front may answer in its own way.
  const answer = await response.json().catch(() => null);
  throw new Refusal(answer?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export const requestJson = async (path, body) => (await request(path, body)).json();

/** The chunks of a stream. An error event throws, and so does a stream that ends without [DONE]. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the reply was complete.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
