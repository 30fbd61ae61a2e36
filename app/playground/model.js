// The served model and its LoRA adapters, from the cards of /v1/models.

import { byId, element } from "./dom.js";
import { stored } from "./storage.js";

const menu = byId("adapter");
const chosen = stored("adapter");
let base = null;
let adapters = [];

/** Empty for the base model. */
export const adapterName = () => chosen.get() ?? "";
export const modelName = () => adapterName() || base?.id;
/** True too while the model is not known: before the key is entered, or while it loads. */
export const maySee = () => !base || Boolean(base.input_modalities?.includes("image"));

/** Fits the page to the cards, and gives a line that describes the model. */
export function useCards(cards) {
  [base] = cards;
  adapters = cards.filter((card) => card.parent).map((card) => card.id);
  const { id, family, max_model_len: length, tasks = ["generate"] } = base;
  document.body.classList.toggle("cannot-chat", !tasks.includes("generate"));
  byId("tasks").textContent = tasks.join(", ");
  listAdapters();
  return [id, family, `${length.toLocaleString("en")} tokens`].filter(Boolean).join(" · ");
}

/** A chosen adapter that is unloaded stays chosen, so that no other model answers in its name. */
function listAdapters() {
  const name = adapterName();
  const options = adapters.map((value) => element("option", { value }, value));
  if (name && !adapters.includes(name)) options.push(element("option", { value: name }, `${name} (not loaded)`));
  menu.parentNode.hidden = !options.length;
  options.unshift(element("option", { value: "" }, "None"));
  // New options would disturb a menu that is open.
  const isListed = (option, index) => option.isEqualNode(menu.options[index] ?? null);
  if (options.length !== menu.length || !options.every(isListed)) menu.replaceChildren(...options);
  menu.value = name;
}

menu.onchange = () => {
  chosen.set(menu.value);
  listAdapters();
};
