// The view follows a growing reply until the user turns to something else, and again once they are back at the end.

import { byId } from "./dom.js";

const END_MARGIN = 8;
const scroller = byId("scroller");
let follows = true;
let lastTop = 0;

export function followOutput() {
  follows = true;
}

scroller.onscroll = () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < END_MARGIN) follows = true;
  else if (scroller.scrollTop < lastTop) follows = false;
  lastTop = scroller.scrollTop;
};

// What the user unfolds is to be read from its start.
scroller.addEventListener("click", ({ target }) => {
  if (target.closest("details:not([open]) > summary")) follows = false;
});

const resizes = new ResizeObserver(() => {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
});
resizes.observe(byId("transcript"));
// It shrinks as the composer grows.
resizes.observe(scroller);
