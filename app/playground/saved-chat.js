// Keeps the chat and the draft across a reload. Their images are saved apart, since they change far less often.

import { Attachment } from "./attachments.js";
import { parseExactly } from "./settings.js";
import { isAllSaved, savedImage, saveImages, stored } from "./storage.js";

const saved = stored("chat");

/**
 * What `keepChat` saved last, or null, and the names of the images that the tab no longer has.
 * Each of those has become a text part that says so.
 */
export function savedChat() {
  const lost = new Set();
  const chat = parseExactly(saved.get() ?? "null", (value) => {
    if (!value?.savedImage) return value;
    const { savedImage: id, name, size } = value;
    if (savedImage(id)) return new Attachment(name, size, savedImage(id), id);
    lost.add(name);
    return { type: "text", text: `[${name} was not kept]` };
  });
  return { chat, lost: [...lost] };
}

/** Saves what `snapshot` gives, at each input and when the page is left. Gives the function for other changes. */
export function keepChat(snapshot) {
  let isDue = false;

  function save() {
    isDue = false;
    const images = {};
    // `value` is what an attachment's `toJSON` has made of it.
    function setImageAside(key, value) {
      if (!(this[key] instanceof Attachment)) return value;
      const { id, name, size, url } = this[key];
      images[id] = url;
      return { savedImage: id, name, size };
    }
    saved.set(JSON.stringify(snapshot(), setImageAside));
    saveImages(images);
  }

  /** Once for all the changes of one action, such as an image's move from the draft to the chat. */
  function saveSoon() {
    if (!isDue) queueMicrotask(save);
    isDue = true;
  }

  addEventListener("input", saveSoon);
  // A browser may discard a hidden tab with no further event.
  document.addEventListener("visibilitychange", save);
  addEventListener("beforeunload", (event) => {
    save();
    if (!isAllSaved()) event.preventDefault();
  });
  return saveSoon;
}
