// What the user sent, and the reply to it.

import { CHAT_URL, chunks, request } from "./api.js";
import { Choice } from "./choice.js";
import { element } from "./dom.js";
import { Figures } from "./figures.js";
import { adapterName } from "./model.js";

// The settings' labels, for the fields that x-request-adjusted names.
const LABELS = { n: "Choices", max_tokens: "Max tokens", thinking_budget: "Budget" };
let turns = 0;

export class Turn {
  #group = `turn-${turns++}`;
  #choices = [];
  #grid = element("div.choices");
  #adjustments = element("p.warning.adjustments");
  #stopped = element("p.warning");
  #failure = element("p.error", { role: "alert" });
  #figures = new Figures();
  #reply;
  #body;
  #actions;

  /** `input` has the new messages, and `body` the whole request. */
  constructor(input, body, actions) {
    this.input = input;
    this.#body = body;
    this.#actions = actions;
    const footer = element(
      "footer",
      {},
      this.#figures.node,
      element("button.quiet", { onclick: () => actions.showPrompt(body) }, "Prompt"),
      element("button.quiet", { onclick: () => actions.copyCurl(body) }, "Copy as curl"),
      element("button.quiet.last-only", { onclick: actions.regenerate }, "Regenerate"),
    );
    this.#reply = element("div.reply", {}, this.#adjustments, this.#grid, this.#stopped, this.#failure, footer);
    if (body.model === adapterName()) this.#reply.prepend(element("p.note.adapter", {}, `Adapter: ${body.model}`));
    this.node = element("article.turn", {}, ...input.map(bubble), this.#reply);
  }

  get hasReply() {
    return this.#choices.some((choice) => !choice.isEmpty);
  }

  /** Throws if the request fails before its first token. A later failure is shown beside what had arrived. */
  async run(signal) {
    this.#reply.setAttribute("aria-busy", true);
    try {
      const response = await request(CHAT_URL, this.#body, signal);
      const adjusted = response.headers.get("x-request-adjusted");
      if (adjusted) this.#adjustments.append(`The server adjusted the request. ${inPageWords(adjusted)}`);
      for await (const chunk of chunks(response, signal)) {
        for (const part of chunk.choices) this.#choice(part.index).read(part);
        this.#figures.note(chunk.usage);
      }
    } catch (error) {
      if (signal.aborted) this.#stopped.append("Stopped.");
      else if (this.hasReply) this.#failure.textContent = error.message;
      else throw error;
    } finally {
      this.#figures.show();
      this.#reply.setAttribute("aria-busy", false);
    }
  }

  messages() {
    const chosen = this.#chosen();
    return chosen ? [...this.input, chosen.message()] : this.input;
  }

  results() {
    return this.#chosen()?.results() ?? [];
  }

  /** Once the chat has gone on from a choice, no other can be marked. */
  setLast(isLast) {
    for (const choice of this.#choices) choice.radio.disabled = !isLast;
  }

  #chosen() {
    return this.#choices.find((choice) => choice.radio.checked);
  }

  #choice(index) {
    while (this.#choices.length <= index) {
      const choice = new Choice(this.#choices.length, this.#group, this.#actions.answer);
      this.#choices.push(choice);
      this.#grid.append(choice.node);
    }
    return this.#choices[index];
  }
}

/** "n=4, max_tokens=90" becomes "Choices: 4, Max tokens: 90". */
function inPageWords(adjusted) {
  return adjusted.replace(/(?<=^|, )([^=]+)=/g, (_, field) => `${LABELS[field] ?? field}: `);
}

function bubble({ role, name, content }) {
  if (role === "tool") {
    const result = element("pre.text", { dir: "auto" }, content);
    return element("div.message", {}, element("p.note", {}, `Result of ${name}`), result);
  }
  const parts = Array.isArray(content) ? content : [{ type: "text", text: content }];
  return element("div.message", {}, ...parts.map(showPart));
}

function showPart(part, index) {
  if (part.type === "text") return element("div.text", { dir: "auto" }, part.text);
  return element("img", { src: part.image_url.url, alt: `Image ${index + 1}` });
}
