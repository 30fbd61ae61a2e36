// Streamed text that takes on its tokens' colours as their logprob entries arrive.

import { element } from "./dom.js";
import { Sections } from "./sections.js";
import { inspectable } from "./tooltip.js";

// An entry comes with the last of its text, so none will come for text that is this far from the end.
const MAX_UNMARKED = 1000;
const FIRST_WORD = /^\S{0,64}\s?/u;

export class TokenText {
  text = "";
  #sections;
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #entries = [];
  #spelled = "";
  #register;

  constructor(selector) {
    this.node = element(`${selector}.text`, { dir: "auto" });
    this.#sections = new Sections(this.node);
    this.#register = inspectable(this.node);
  }

  /** What is shown is always the text of the deltas. Entries only mark it, and may come later. */
  append(text, entries) {
    this.#write(text ?? "");
    for (const token of this.#tokens(entries)) this.#mark(token);
    const { tail } = this.#sections;
    while (tail.length > MAX_UNMARKED) this.#sections.settle(FIRST_WORD.exec(tail.data)[0].length);
  }

  /** Adds a whole text that has no entries. It goes in pieces, since each word that settles copies the tail. */
  restore(text) {
    for (const piece of text.match(/[^]{1,1000}/gu) ?? []) this.append(piece);
  }

  /** For a call, whose entries spell what the model wrote and not the JSON that it became. */
  appendAsWritten(entries) {
    for (const token of this.#tokens(entries)) {
      this.#write(token.text);
      this.#mark(token);
    }
  }

  #write(text) {
    if (!text) return;
    this.text += text;
    this.#sections.write(text);
  }

  /** Tokens that share a character are given together. */
  *#tokens(entries) {
    for (const entry of entries ?? []) {
      this.#entries.push(entry);
      this.#spelled += this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      if (endsInsideCharacter(this.#entries.flatMap((each) => each.bytes))) continue;
      yield { text: this.#spelled, entries: this.#entries };
      this.#entries = [];
      this.#spelled = "";
    }
  }

  #mark({ text, entries }) {
    const [start, end] = locate(text, this.#sections.tail.data);
    if (start === end) return;
    const span = element("span.token");
    const probability = Math.exp(entries.reduce((sum, entry) => sum + entry.logprob, 0));
    span.style.setProperty("--doubt", `${Math.round(70 * Math.max(1 - probability, 0) ** 0.8)}%`);
    this.#register(span, entries);
    if (start) this.#sections.settle(start);
    this.#sections.settle(end - start, span);
  }
}

function endsInsideCharacter(bytes) {
  const lead = bytes.findLastIndex((byte) => byte < 0x80 || byte >= 0xc0);
  if (lead < 0 || bytes[lead] < 0xc2 || bytes[lead] > 0xf4) return false;
  return bytes.length - lead < (bytes[lead] >= 0xf0 ? 4 : bytes[lead] >= 0xe0 ? 3 : 2);
}

/** Where a token lies in the text that is still unmarked. Framing or a stop string may have cut its ends. */
function locate(token, text) {
  const at = text.indexOf(token);
  if (at >= 0) return [at, at + token.length];
  for (let cut = 0; cut < token.length; cut++) {
    const head = text.slice(0, token.length - cut);
    if (token.startsWith(head, cut)) return [0, head.length];
  }
  return [0, 0];
}
