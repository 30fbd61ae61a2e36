// A reply's speed and size, as this browser saw them.

import { element } from "./dom.js";

// Over less time than this, a rate would only tell how the network bundled the chunks.
const SHORTEST_RATE_MS = 100;

export class Figures {
  node = element("p.figures.note");
  #frame = null;
  #start = performance.now();
  #first = null;
  #latest = null;

  note(usage) {
    if (!usage?.completion_tokens) return;
    if (usage.completion_tokens !== this.#latest?.usage.completion_tokens) {
      this.#latest = { at: performance.now() };
    }
    this.#latest.usage = usage;
    this.#first ??= { ...this.#latest };
    this.#frame ??= requestAnimationFrame(() => this.show());
  }

  show() {
    this.#frame = null;
    if (!this.#first) return;
    const { usage, at } = this.#latest;
    const wait = this.#first.at - this.#start;
    const elapsed = at - this.#first.at;
    const rate = (1000 * (usage.completion_tokens - this.#first.usage.completion_tokens)) / elapsed;
    const reasoning = usage.completion_tokens_details.reasoning_tokens;
    const parts = [
      `First token ${wait < 1000 ? `${Math.round(wait)} ms` : `${(wait / 1000).toFixed(1)} s`}`,
      elapsed >= SHORTEST_RATE_MS && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
      `${usage.prompt_tokens} in, ${usage.completion_tokens} out${reasoning ? ` (${reasoning} reasoning)` : ""}`,
    ];
    this.node.textContent = parts.filter(Boolean).join(" · ");
  }
}
