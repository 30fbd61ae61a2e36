// A token's probability and its alternatives, by pointer or by the arrow keys.

import { byId, element } from "./dom.js";

const GAP = 8;
// A character of four bytes has at most four tokens, but a run of tokens that straddle characters has no end.
const MAX_TABLES = 4;
const tooltip = byId("tooltip");
const entriesOf = new WeakMap();
const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
let inspected = null;

/** Gives the function that adds a token's span to `block`'s inspectable ones. */
export function inspectable(block) {
  const spans = [];
  // The browser scrolls to the block only after this event.
  block.onfocus = () => requestAnimationFrame(() => enter(block, spans));
  block.onblur = () => block.contains(inspected) && inspect(null);
  block.onkeydown = (event) => move(spans, event);
  return (span, entries) => {
    if (!spans.length) block.tabIndex = 0;
    spans.push(span);
    entriesOf.set(span, entries);
  };
}

function enter(block, spans) {
  if (block.matches(":focus-visible") && !block.contains(inspected)) inspect(spans.find(isInView) ?? null);
}

/** Whether its middle is clipped neither by the chat nor by its choice's card. */
function isInView(span) {
  const { top, bottom } = span.getBoundingClientRect();
  const middle = (top + bottom) / 2;
  const views = [byId("scroller"), span.closest(".view")].map((view) => view.getBoundingClientRect());
  return views.every((view) => middle > view.top && middle < view.bottom);
}

function move(spans, event) {
  const current = spans.indexOf(inspected);
  const next = {
    ArrowRight: spans[current + 1] ?? spans.at(-1),
    ArrowLeft: current < 0 ? spans.at(-1) : spans[Math.max(current - 1, 0)],
    Home: spans[0],
    End: spans.at(-1),
  }[event.key];
  if (!next || event.shiftKey || event.altKey) return;
  event.preventDefault();
  next.scrollIntoView({ block: "nearest", inline: "nearest" });
  inspect(next);
}

export function inspect(span) {
  inspected?.classList.remove("inspected");
  inspected = span;
  tooltip.hidden = !span;
  if (!span) return;
  span.classList.add("inspected");
  tooltip.replaceChildren(...entriesOf.get(span).slice(0, MAX_TABLES).map(table));
  place();
}

/** Below the token if it fits there, and else on the side with more room. It never covers the token. */
function place() {
  if (!isInView(inspected)) return inspect(null);
  const anchor = inspected.getBoundingClientRect();
  const roomAbove = anchor.top - 2 * GAP;
  const roomBelow = innerHeight - anchor.bottom - 2 * GAP;
  const isBelow = roomBelow > Math.min(tooltip.scrollHeight, roomAbove);
  tooltip.style.maxHeight = `${isBelow ? roomBelow : roomAbove}px`;
  tooltip.classList.toggle("scrolls", tooltip.scrollHeight > tooltip.clientHeight);
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  tooltip.style.top = `${isBelow ? anchor.bottom + GAP : anchor.top - GAP - height}px`;
  tooltip.style.left = `${Math.max(GAP, Math.min(anchor.left, innerWidth - width - GAP))}px`;
}

function table(entry) {
  const sampled = entry.top_logprobs.find(
    (each) => each.logprob === entry.logprob && String(each.bytes) === String(entry.bytes),
  );
  const rows = (sampled ? entry.top_logprobs : [...entry.top_logprobs, entry]).map((each) => {
    const cells = [label(each), `${(100 * Math.exp(each.logprob)).toFixed(1)}%`, each.logprob.toFixed(3)];
    const selector = each === (sampled ?? entry) ? "tr.sampled" : "tr";
    return element(selector, {}, ...cells.map((cell) => element("td", {}, cell)));
  });
  const heads = ["Token", "Probability", "Logprob"].map((head) => element("th", {}, head));
  return element("table", {}, element("tr", {}, ...heads), ...rows);
}

/** Quoted, so that whitespace shows. Part of a character is given as its bytes. */
function label({ bytes }) {
  try {
    return JSON.stringify(strict.decode(Uint8Array.from(bytes)));
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

function pointAt({ target }) {
  if (target !== inspected && !tooltip.contains(target)) inspect(entriesOf.has(target) ? target : null);
}

// Not "pointerover", which also comes when the keys scroll the text under a mouse that lies still.
addEventListener("pointermove", pointAt);
addEventListener("pointerdown", pointAt);
addEventListener("scroll", () => inspected && place(), true);

/** An Escape that closes the tooltip does nothing else, such as stopping the reply. */
function closeOnEscape(event) {
  if (event.key !== "Escape" || !inspected) return;
  event.stopPropagation();
  inspect(null);
}
addEventListener("keydown", closeOnEscape, { capture: true });
