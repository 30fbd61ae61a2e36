// What lasts across a reload, and goes with the tab.

// Servers behind different path prefixes of one host each have their own items.
const PREFIX = new URL("../", import.meta.url).pathname;
// A browser passes an entry of its history between processes in one message, whose size is limited.
const MAX_IMAGE_CHARACTERS = 48 * 2 ** 20;
// The names of what the browser had no room for.
const unsaved = new Set();
let savedImageIds = Object.keys(history.state ?? {}).join();

export const isAllSaved = () => !unsaved.size;

/** A text in the session storage. If there is no room there, it lasts as long as the page. */
export function stored(name) {
  const item = `prefrontal-${name} ${PREFIX}`;
  let latest;
  return {
    get: () => (unsaved.has(name) ? latest : sessionStorage.getItem(item)),
    set(text) {
      latest = text;
      attempt(name, () => sessionStorage.setItem(item, text));
    },
  };
}

/** The data URL that `saveImages` was given under this id, if the tab still has it. */
export const savedImage = (id) => history.state?.[id];

/** Images are too large for the session storage, and a database would outlast the tab. So they go in its history. */
export function saveImages(urlsById) {
  const ids = Object.keys(urlsById).join();
  if (ids === savedImageIds) return;
  savedImageIds = ids;
  attempt("images", () => {
    const size = Object.values(urlsById).reduce((sum, url) => sum + url.length, 0);
    if (size > MAX_IMAGE_CHARACTERS) throw new RangeError();
    history.replaceState(urlsById, "");
  });
}

function attempt(name, save) {
  try {
    save();
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
}

/** Fills in a form's values that were saved, and saves each later input. */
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
