// Text that grows at its end, at a cost that does not grow with it.
//
// When a block changes, the browser lays out all of its text again. So the text is kept in sections, each laid out
// alone, and only the last one changes. A section begins on a new line, but adds nothing to text that is copied.

import { element } from "./dom.js";

// The lengths from which a section ends: with a line, else with a word, else anywhere.
const LENGTH_AT_LINE = 1000;
const LENGTH_AT_WORD = 4000;
const LENGTH_ANYWHERE = 5000;

export class Sections {
  /** The end of the text, which is not settled yet. */
  tail = new Text();
  #block;
  #settledLength = 0;

  constructor(block) {
    this.#block = block;
  }

  write(text) {
    if (!this.tail.parentNode) this.#begin();
    this.tail.appendData(text);
  }

  /** Takes `length` characters off the tail for good. They go into `wrapper`, if there is one. */
  settle(length, wrapper) {
    const text = this.tail.substringData(0, length);
    this.tail.deleteData(0, length);
    wrapper?.append(text);
    this.tail.before(wrapper ?? text);
    this.#settledLength += length;
    if (this.#settledLength >= this.#lengthToEndAfter(text)) this.#begin();
  }

  #lengthToEndAfter(text) {
    if (text.endsWith("\n")) return LENGTH_AT_LINE;
    if (/\s/.test(text.at(-1) + this.tail.substringData(0, 1))) return LENGTH_AT_WORD;
    return LENGTH_ANYWHERE;
  }

  #begin() {
    this.#block.append(element("span.section", {}, this.tail));
    this.#settledLength = 0;
  }
}
