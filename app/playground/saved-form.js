// Keeps a form's values across a reload of the tab.

import { stored } from "./api.js";

/** Fills in the values that were saved, and saves each later input. */
export function keepValues(form) {
  const saved = stored(form.id);
  const names = new Set([...form.querySelectorAll("[name]")].map((field) => field.name));
  // For radio buttons, `form.elements[name]` is their group, whose value is that of the marked one.
  const fields = [...names].map((name) => [name, form.elements[name]]);
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");

  const values = JSON.parse(saved.get() ?? "{}");
  for (const [name, field] of fields) {
    if (name in values) field[property(field)] = values[name];
  }
  form.addEventListener("input", () => {
    for (const [name, field] of fields) values[name] = field[property(field)];
    saved.set(JSON.stringify(values));
  });
}
