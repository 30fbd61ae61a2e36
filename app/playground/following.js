// A view follows a growing reply until the user turns to something else, and again once they are back at the end.

const END_MARGIN = 8;

/** Keeps `view` scrolled to the end of `content`. Gives the function that makes it follow again. */
export function follow(view, content) {
  let follows = true;
  let lastTop = 0;
  let lastWidth = 0;

  view.onscroll = () => {
    if (view.scrollHeight - view.scrollTop - view.clientHeight < END_MARGIN) follows = true;
    // In a view that has become wider the text is shorter, and the browser scrolls up by itself.
    else if (view.scrollTop < lastTop && view.clientWidth === lastWidth) follows = false;
    lastTop = view.scrollTop;
  };

  // What the user unfolds is to be read from its start.
  view.addEventListener("click", ({ target }) => {
    if (target.closest("details:not([open]) > summary")) follows = false;
  });

  const resizes = new ResizeObserver(() => {
    if (follows) view.scrollTop = view.scrollHeight;
    lastTop = view.scrollTop;
    lastWidth = view.clientWidth;
  });
  resizes.observe(content);
  // It shrinks as the composer grows.
  resizes.observe(view);
  return () => (follows = true);
}
