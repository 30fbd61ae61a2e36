// One choice of a reply: its reasoning, its answer and its tool calls.

import { element } from "./dom.js";
import { follow } from "./following.js";
import { TokenText } from "./tokens.js";

export class Choice {
  #reasoning = new TokenText("div");
  #content = new TokenText("div.answer");
  #calls = [];
  // The fields of its last chunk.
  #ending = {};
  #fold = element("details.reasoning", { open: true, hidden: true }, element("summary", {}, "Reasoning"));
  #form = element("form.calls", {}, element("button.primary.answering.last-only", {}, "Send results"));
  #title = new Text();
  #notes = element("p.warning");

  /** `group` names the reply's radio buttons. `onResults` gets the tool messages that the user wrote. */
  constructor(index, group, onResults) {
    this.radio = element("input.last-only", { type: "radio", name: group, checked: index === 0 });
    this.#fold.append(this.#reasoning.node);
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      onResults(this.results());
    };
    const title = element("label.check", { title: "The chat goes on from the marked choice" });
    title.append(this.radio, this.#title);
    const parts = element("div.parts", {}, this.#fold, this.#content.node, this.#form, this.#notes);
    const view = element("div.view", {}, parts);
    this.node = element("div.choice.waiting", {}, title, view);
    follow(view, parts);
  }

  setTitle(text) {
    this.#title.data = text;
  }

  read({ delta, logprobs, ...ending }) {
    this.#reasoning.append(delta.reasoning_content ?? delta.reasoning, logprobs?.reasoning_content);
    this.#content.append(delta.content, logprobs?.content);
    for (const part of delta.tool_calls ?? []) {
      const call = this.#calls[part.index] ?? this.#addCall(part.index, part.id, part.function.name);
      call.arguments.append(part.function.arguments);
      if (part.outcome) call.mark(part.outcome);
    }
    this.#calls.at(-1)?.written.appendAsWritten(logprobs?.tool_calls);
    this.#update(ending);
  }

  /** All but its logprobs, which are a hundred times as large. */
  snapshot() {
    const calls = this.#calls.map((call) => call.snapshot());
    const isMarked = this.radio.checked;
    return { reasoning: this.#reasoning.text, content: this.#content.text, calls, ending: this.#ending, isMarked };
  }

  restore({ reasoning, content, calls, ending, isMarked }) {
    this.#reasoning.restore(reasoning);
    this.#content.restore(content);
    calls.forEach((call, index) => this.#addCall(index, call.id, call.name).restore(call));
    this.radio.checked = isMarked;
    this.#update(ending);
  }

  get isEmpty() {
    return !(this.#reasoning.text || this.#content.text || this.#calls.length || this.#ending.finish_reason);
  }

  /** The calls that wait for a result. If one is cut or broken, none can be answered. */
  get openCalls() {
    return this.#ending.finish_reason === "tool_calls" ? this.#calls : [];
  }

  /** A tool message for each open call, with what the user has typed so far. */
  results() {
    return this.openCalls.map((call) => call.result());
  }

  /** This choice as history, without calls that can't be answered. */
  message() {
    const message = { role: "assistant", content: this.#content.text };
    if (this.#reasoning.text) message.reasoning_content = this.#reasoning.text;
    if (this.openCalls.length) message.tool_calls = this.#calls.map((call) => call.asSent());
    return message;
  }

  #addCall(index, id, name) {
    this.#calls[index] = new Call(id, name);
    this.#form.lastChild.before(this.#calls[index].node);
    return this.#calls[index];
  }

  #update(ending) {
    if (this.#reasoning.text) this.#fold.hidden = false;
    if (ending.finish_reason) this.#finish(ending);
    this.node.classList.toggle("waiting", this.isEmpty);
  }

  #finish({ finish_reason: reason, stop_reason: stop, content_fallback: fallback, reasoning_loop: loop }) {
    this.#ending = { finish_reason: reason, stop_reason: stop, content_fallback: fallback, reasoning_loop: loop };
    this.node.classList.toggle("answerable", reason === "tool_calls");
    const hasBrokenCall = this.#calls.some((call) => call.outcome === "broken");
    const notes = [
      hasBrokenCall && "The model wrote a call that is past repair.",
      reason === "length" && !hasBrokenCall && "Cut off by the token limit.",
      reason === "repetition" && "Cut off where it repeated itself.",
      reason !== "repetition" && typeof stop === "string" && `Ended at the stop string ${JSON.stringify(stop)}.`,
      loop && "The reasoning fell into a loop, and was closed.",
      fallback && "The model wrote no answer, so this is the last line of its reasoning.",
      !(this.#content.text || this.#calls.length) && "The answer is empty.",
    ];
    this.#notes.textContent = notes.filter(Boolean).join(" ");
  }
}

class Call {
  arguments = new TokenText("pre.arguments");
  written = new TokenText("pre.written");
  outcome = "whole";
  box = element("textarea.code", { rows: 2, spellcheck: false, placeholder: "What the tool returns" });

  constructor(id, name) {
    this.id = id;
    this.name = name;
    this.node = element(
      "div.call",
      {},
      element("h3", {}, name),
      this.arguments.node,
      element("details", {}, element("summary.note", {}, "As the model wrote it"), this.written.node),
      element("label.answering.last-only", {}, "Result", this.box),
    );
  }

  mark(outcome) {
    this.outcome = outcome;
    this.node.firstChild.append(element("span.warning", {}, ` (${outcome})`));
  }

  snapshot() {
    const { id, name, outcome } = this;
    return { id, name, outcome, arguments: this.arguments.text, written: this.written.text, content: this.box.value };
  }

  restore(saved) {
    this.arguments.restore(saved.arguments);
    this.written.restore(saved.written);
    if (saved.outcome !== this.outcome) this.mark(saved.outcome);
    this.box.value = saved.content;
  }

  asSent() {
    return { id: this.id, type: "function", function: { name: this.name, arguments: this.arguments.text } };
  }

  result() {
    return { role: "tool", tool_call_id: this.id, name: this.name, content: this.box.value };
  }
}
