// What the user sent, and the reply to it.

import { CHAT_URL, chunks, request } from "./api.js";
import { Choice } from "./choice.js";
import { element } from "./dom.js";
import { Figures } from "./figures.js";
import { Silence } from "./silence.js";

// The settings' labels, for the fields that x-request-adjusted names.
const LABELS = { n: "Choices", max_tokens: "Max tokens", thinking_budget: "Budget", "history.image": "Earlier images" };
let turns = 0;

export class Turn {
  #group = `turn-${turns++}`;
  #choices = [];
  #grid = element("div.choices");
  #figures = new Figures();
  #silence = new Silence(() => this.#figures.pause());
  // The texts around the choices.
  #lines = {
    replaced: element("p.warning.replaced"),
    adjustments: element("p.warning.adjustments"),
    stopped: element("p.warning"),
    failure: element("p.error", { role: "alert" }),
    figures: this.#figures.node,
  };
  // Results that were typed for the reply that this one replaces, and that none of its calls has taken.
  #spareResults = [];
  #unsent = element("div.unsent");
  #isLast = true;
  #reply;
  #body;
  #adapter;
  #actions;

  /** `input` has the new messages, and `body` the whole request. `adapter` is the one that was chosen. */
  constructor(input, body, adapter, actions) {
    this.input = input;
    this.#body = body;
    this.#adapter = adapter;
    this.#actions = actions;
    const { replaced, adjustments, stopped, failure, figures } = this.#lines;
    const footer = element(
      "footer",
      {},
      figures,
      element("button.quiet", { onclick: () => actions.showPrompt(body) }, "Prompt"),
      element("button.quiet", { onclick: () => actions.copyCurl(body) }, "Copy as curl"),
      element("button.quiet.last-only", { onclick: actions.regenerate }, "Regenerate"),
    );
    const notices = element("div.notices", {}, replaced, adjustments);
    this.#reply = element("div.reply", { ariaBusy: false }, notices, this.#grid, this.#silence.node);
    this.#reply.append(stopped, failure, this.#unsent, footer);
    if (body.model === adapter) this.#reply.prepend(element("p.note.adapter", {}, `Adapter: ${adapter}`));
    this.node = element("article.turn", {}, ...input.map(bubble), this.#reply);
  }

  /** From its `snapshot`. `history` has the messages of the turns before it. */
  static restored(saved, history, actions) {
    const messages = [...saved.body.messages, ...history, ...saved.input];
    const turn = new Turn(saved.input, { ...saved.body, messages }, saved.adapter, actions);
    for (const [name, text] of Object.entries(saved.lines)) turn.#lines[name].textContent = text;
    turn.#addChoices(saved.choices.length);
    saved.choices.forEach((choice, index) => turn.#choices[index].restore(choice));
    turn.#spareResults = saved.spareResults;
    return turn;
  }

  /** A reply that is still running is saved as one that was stopped. */
  snapshot() {
    const lines = Object.fromEntries(Object.entries(this.#lines).map(([name, line]) => [name, line.textContent]));
    if (this.#reply.ariaBusy === "true") lines.stopped = "Stopped.";
    return {
      input: this.input,
      body: { ...this.#body, messages: this.#body.messages.filter(({ role }) => role === "system") },
      adapter: this.#adapter,
      choices: this.#choices.map((choice) => choice.snapshot()),
      spareResults: this.#spareResults,
      lines,
    };
  }

  get hasReply() {
    return this.#choices.some((choice) => !choice.isEmpty);
  }

  /**
   * Throws if the request fails before its first token. A later failure is shown beside what had arrived.
   * `replaced` names the settings that Other fields override, and `results` are offered to the reply's calls.
   */
  async run(signal, { replaced, results }) {
    if (replaced.length) this.#lines.replaced.append(`Other fields replace your setting of ${replaced.join(", ")}.`);
    this.#spareResults = results;
    this.#reply.ariaBusy = true;
    this.#silence.start();
    try {
      await this.#read(await request(CHAT_URL, this.#body, signal), signal);
    } catch (error) {
      if (signal.aborted) this.#lines.stopped.append("Stopped.");
      else if (this.hasReply) this.#lines.failure.textContent = error.message;
      else throw error;
    } finally {
      this.#silence.stop();
      this.#figures.show();
      this.#offerSpareResults();
      this.#reply.ariaBusy = false;
    }
  }

  messages() {
    const chosen = this.#chosen();
    return chosen ? [...this.input, chosen.message()] : this.input;
  }

  results() {
    return this.#chosen()?.results() ?? [];
  }

  /** Every result that the user has typed here, each once, and first those of the marked choice. */
  typedResults() {
    const calls = [...(this.#chosen()?.openCalls ?? []), ...this.#choices.flatMap((choice) => choice.openCalls)];
    const typed = [...calls.map((call) => call.snapshot()), ...this.#spareResults].filter(({ content }) => content);
    return typed.filter((result, index) => typed.findIndex((each) => isSameResult(each, result)) === index);
  }

  /** Once the chat has gone on from a choice, no other can be marked. */
  setLast(isLast) {
    this.#isLast = isLast;
    for (const choice of this.#choices) choice.radio.disabled = !isLast;
    this.#showUnsentResults();
  }

  async #read(response, signal) {
    const adjusted = response.headers.get("x-request-adjusted") ?? "";
    if (adjusted) this.#lines.adjustments.append(`The server adjusted the request. ${inPageWords(adjusted)}`);
    this.#addChoices(Number(/(?:^|, )n=(\d+)/.exec(adjusted)?.[1] ?? this.#body.n ?? 1));
    for await (const chunk of chunks(response, signal)) {
      for (const part of chunk.choices) {
        this.#addChoices(part.index + 1);
        this.#choices[part.index].read(part);
      }
      this.#figures.note(chunk.usage);
      this.#silence.noteChunk();
    }
  }

  #chosen() {
    return this.#choices.find((choice) => choice.radio.checked);
  }

  #addChoices(count) {
    if (this.#choices.length >= count) return;
    while (this.#choices.length < count) {
      this.#choices.push(new Choice(this.#choices.length, this.#group, this.#actions.answer));
      this.#grid.append(this.#choices.at(-1).node);
    }
    this.#choices.forEach((choice, index) => choice.setTitle(`Choice ${index + 1} of ${count}`));
  }

  /** A result goes only to the same call. For other arguments it would be a wrong answer. */
  #offerSpareResults() {
    const taken = new Set();
    for (const call of this.#choices.flatMap((choice) => choice.openCalls)) {
      const fitting = this.#spareResults.filter((result) => isSameCall(result, call.snapshot()));
      const result = fitting.find((each) => !taken.has(each)) ?? fitting[0];
      call.box.value = result?.content ?? "";
      taken.add(result);
    }
    this.#spareResults = this.#spareResults.filter((result) => !taken.has(result));
    this.#showUnsentResults();
  }

  /** Those that have no box, or no longer one. */
  #showUnsentResults() {
    const sent = this.#chosen()?.openCalls.map((call) => call.snapshot()) ?? [];
    const isUnsent = (result) => !sent.some((each) => isSameResult(each, result));
    const unsent = this.#isLast ? this.#spareResults : this.typedResults().filter(isUnsent);
    const show = (result) => [
      element("p.note", {}, `Not sent: your result of ${result.name} ${result.arguments}`),
      element("pre.text", { dir: "auto" }, result.content),
    ];
    this.#unsent.replaceChildren(...unsent.flatMap(show));
  }
}

const isSameCall = (one, other) => one.name === other.name && one.arguments === other.arguments;
const isSameResult = (one, other) => isSameCall(one, other) && one.content === other.content;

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

function showPart(part) {
  if (part.type === "text") return element("div.text", { dir: "auto" }, part.text);
  return element("img", { src: part.url, alt: part.name, title: part.name });
}
