// The message that is being written: its text and its images.

import { attachedImages, setAttachedImages } from "./attachments.js";
import { byId } from "./dom.js";

const box = byId("message");
const NOTHING = { text: "", images: [] };

/** A list of the one message, or an empty list if there is nothing to send. */
export function draftMessages() {
  const text = box.value.trim() ? box.value : "";
  const parts = [...attachedImages()];
  if (!parts.length) return text ? [{ role: "user", content: text }] : [];
  if (text) parts.push({ type: "text", text });
  return [{ role: "user", content: parts }];
}

/** What the composer holds, after an `earlier` draft that was taken from it. */
export function draft(earlier = NOTHING) {
  const text = [earlier.text, box.value].filter(Boolean).join("\n");
  return { text, images: [...earlier.images, ...attachedImages()] };
}

export function setDraft({ text, images }) {
  box.value = text;
  setAttachedImages(images);
}

/** Empties the composer, and gives what it held. */
export function takeDraft() {
  const taken = draft();
  setDraft(NOTHING);
  return taken;
}
