export const byId = (id) => document.getElementById(id);

/** `element("p.note", {hidden: true}, "words")`. Children that are strings become text, never markup. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}
