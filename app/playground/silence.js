// The line beside a reply that stands still. A stream doesn't say why it does, so the server is asked.

import { element } from "./dom.js";
import { checkReadiness } from "./status.js";

const CHECK_MS = 1000;
const LONG_MS = 10_000;

export class Silence {
  node = element("p.warning.silence", { role: "status" });
  #onPause;
  #timer;
  // When the latest chunk came. Null before the first.
  #latest = null;
  #isPaused = false;
  #isAsking = false;

  /** `onPause` is called when the server turns out to have no running engine. */
  constructor(onPause) {
    this.#onPause = onPause;
  }

  start() {
    this.#timer = setInterval(() => this.#check(), CHECK_MS);
  }

  noteChunk() {
    this.#latest = performance.now();
    if (this.#isPaused) checkReadiness();
    this.#isPaused = false;
    this.#show("");
  }

  stop() {
    clearInterval(this.#timer);
    this.#timer = null;
    this.#show("");
  }

  async #check() {
    const latest = this.#latest;
    if (this.#isAsking || (latest && performance.now() - latest < CHECK_MS)) return;
    this.#isAsking = true;
    const refusal = await checkReadiness();
    this.#isAsking = false;
    if (!this.#timer || latest !== this.#latest) return;
    // A server that is shutting down still finishes its replies.
    if (refusal && refusal.code !== "shutting_down") {
      this.#isPaused = true;
      this.#onPause();
      const isRestart = refusal.code === "engine_unavailable";
      this.#show(isRestart ? "The engine is restarting. The reply will go on." : `The reply waits. ${refusal.reason}`);
    } else if (this.#isPaused) {
      this.#show("The server is ready again. The reply will go on.");
    } else if (latest && performance.now() - latest > LONG_MS) {
      this.#show("The reply waits for the server.");
    }
  }

  #show(text) {
    if (this.node.textContent !== text) this.node.textContent = text;
  }
}
