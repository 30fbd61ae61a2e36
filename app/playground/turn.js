// What the user sent, and the reply to it.

import { CHAT_URL, chunks, request } from "./api.js";
import { Choice } from "./choice.js";
import { element } from "./dom.js";
import { Figures } from "./figures.js";

let turns = 0;

export class Turn {
  #group = `turn-${turns++}`;
  #choices = [];
  #grid = element("div.choices");
  #notice = element("p.warning");
  #failure = element("p.error", { role: "alert" });
  #figures = element("p.figures.note");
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
      this.#figures,
      element("button.quiet", { onclick: () => actions.showPrompt(body) }, "Prompt"),
      element("button.quiet", { onclick: () => actions.copyCurl(body) }, "Copy as curl"),
      element("button.quiet.last-only", { onclick: actions.regenerate }, "Regenerate"),
    );
    this.#reply = element("div.reply", {}, this.#grid, this.#notice, this.#failure, footer);
    this.node = element("article.turn", {}, ...input.map(bubble), this.#reply);
  }

  /** Throws if the request is refused. What goes wrong later is shown beside what had arrived. */
  async run(signal) {
    const figures = new Figures();
    let response;
    this.#reply.setAttribute("aria-busy", true);
    try {
      response = await request(CHAT_URL, this.#body, signal);
      const adjusted = response.headers.get("x-request-adjusted");
      if (adjusted) this.#notice.append(`The server adjusted the request: ${adjusted}. `);
      for await (const chunk of chunks(response)) {
        for (const part of chunk.choices) this.#choice(part.index).read(part);
        figures.note(chunk.usage);
        this.#figures.textContent = figures;
      }
    } catch (error) {
      if (signal.aborted) this.#notice.append("Stopped.");
      else if (response) this.#failure.textContent = error.message;
      else throw error;
    } finally {
      this.#reply.setAttribute("aria-busy", false);
    }
  }

  messages() {
    const chosen = this.#choices.find((choice) => choice.radio.checked);
    return chosen ? [...this.input, chosen.message()] : this.input;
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

function bubble({ role, name, content }) {
  const isResult = role === "tool";
  const text = element(isResult ? "pre.text" : "div.text", { dir: "auto" }, content);
  return element("div.message", {}, isResult ? element("p.note", {}, `Result of ${name}`) : "", text);
}
