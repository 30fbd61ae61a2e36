// Streamed text that takes on its tokens' colours as their logprob entries arrive.

import { element } from "./dom.js";
import { inspectable } from "./tooltip.js";

export class TokenText {
  text = "";
  #plain = new Text();
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #entries = [];
  #spelled = "";
  #register;

  constructor(selector) {
    this.node = element(`${selector}.text`, { dir: "auto" });
    this.#register = inspectable(this.node);
  }

  /** What is shown is always the text of the deltas. Entries only mark it, and may come later. */
  append(text, entries) {
    this.#write(text ?? "");
    for (const token of this.#tokens(entries)) this.#mark(token);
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
    if (!this.text) this.node.append(this.#plain);
    this.text += text;
    this.#plain.appendData(text);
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
    const [start, end] = locate(text, this.#plain.data);
    if (start === end) return;
    const span = element("span.token", {}, this.#plain.data.slice(start, end));
    const probability = Math.exp(entries.reduce((sum, entry) => sum + entry.logprob, 0));
    span.style.setProperty("--doubt", `${Math.round(70 * Math.max(1 - probability, 0) ** 0.8)}%`);
    this.#register(span, entries);
    if (start) this.#plain.before(this.#plain.data.slice(0, start));
    this.#plain.before(span);
    this.#plain.deleteData(0, end);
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
