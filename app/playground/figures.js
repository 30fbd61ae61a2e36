// A reply's speed and size, as this browser saw them.

import { element } from "./dom.js";

// Over less time than this, a rate would only tell how the network bundled the chunks.
const SHORTEST_RATE_MS = 100;

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

export class Figures {
  node = element("p.figures.note");
  #frame = null;
  #usage = null;
  // When the latest token came, or else when the request was sent.
  #latest = performance.now();
  #firstTokenMs = 0;
  // The tokens that count for the rate, and the time that they took.
  #timed = { tokens: 0, ms: 0 };
  #pausedMs = 0;
  #isPaused = false;

  /** Leaves the time from the latest token to the next one out of the rate. */
  pause() {
    this.#isPaused = true;
  }

  note(usage) {
    if (!usage?.completion_tokens) return;
    const tokens = usage.completion_tokens - (this.#usage?.completion_tokens ?? 0);
    if (tokens) this.#time(tokens);
    this.#usage = usage;
    this.#frame ??= requestAnimationFrame(() => this.show());
  }

  show() {
    this.#frame = null;
    const usage = this.#usage;
    if (!usage) return;
    const rate = (1000 * this.#timed.tokens) / this.#timed.ms;
    const reasoning = usage.completion_tokens_details.reasoning_tokens;
    const parts = [
      `First token ${duration(this.#firstTokenMs)}`,
      this.#timed.ms >= SHORTEST_RATE_MS && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
      this.#pausedMs && `paused ${duration(this.#pausedMs)}`,
      `${usage.prompt_tokens} in, ${usage.completion_tokens} out${reasoning ? ` (${reasoning} reasoning)` : ""}`,
    ];
    this.node.textContent = parts.filter(Boolean).join(" · ");
  }

  #time(tokens) {
    const ms = performance.now() - this.#latest;
    this.#latest += ms;
    if (!this.#usage) this.#firstTokenMs = ms;
    else if (this.#isPaused) this.#pausedMs += ms;
    else this.#timed = { tokens: this.#timed.tokens + tokens, ms: this.#timed.ms + ms };
    this.#isPaused = false;
  }
}
