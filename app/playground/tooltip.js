// A token's probability and its alternatives, by pointer or by the arrow keys.

import { byId, element } from "./dom.js";

const GAP = 8;
// A character of four bytes has at most four tokens, but a run of tokens that straddle characters has no end.
const MOST_TABLES = 4;
const tooltip = byId("tooltip");
const entriesOf = new WeakMap();
const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
let inspected = null;

/** Gives the function that adds a token's span to `block`'s inspectable ones. */
export function inspectable(block) {
  block.onpointerover = ({ target }) => inspect(entriesOf.has(target) ? target : null);
  block.onpointerleave = ({ pointerType }) => pointerType === "touch" || inspect(null);
  block.onfocus = () => block.matches(":focus-visible") && inspect(block.firstElementChild);
  block.onblur = () => block.contains(inspected) && inspect(null);
  block.onkeydown = (event) => move(block, event);
  return (span, entries) => {
    block.tabIndex = 0;
    entriesOf.set(span, entries);
  };
}

function move(block, event) {
  const current = block.contains(inspected) ? inspected : null;
  const { firstElementChild: first, lastElementChild: last } = block;
  const next = {
    ArrowRight: current ? (current.nextElementSibling ?? last) : first,
    ArrowLeft: current ? (current.previousElementSibling ?? first) : last,
    Home: first,
    End: last,
  }[event.key];
  if (!next || event.shiftKey || event.altKey) return;
  event.preventDefault();
  next.scrollIntoView({ block: "nearest" });
  inspect(next);
}

export function inspect(span) {
  inspected?.classList.remove("inspected");
  inspected = span;
  tooltip.hidden = !span;
  if (!span) return;
  span.classList.add("inspected");
  tooltip.replaceChildren(...entriesOf.get(span).slice(0, MOST_TABLES).map(table));
  place();
}

function place() {
  const anchor = inspected.getClientRects()[0];
  if (!anchor || anchor.bottom < 0 || anchor.top > innerHeight) return inspect(null);
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const below = anchor.bottom + GAP;
  const top = below + height > innerHeight ? anchor.top - GAP - height : below;
  tooltip.style.top = `${Math.max(GAP, top)}px`;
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

addEventListener("scroll", () => inspected && place(), true);
addEventListener("pointerdown", ({ target }) => entriesOf.has(target) || inspect(null));
addEventListener("keydown", ({ key }) => key === "Escape" && inspect(null));
