// The message that is being written: its text and its images.

import { attachedImages, setAttachedImages } from "./attachments.js";
import { byId } from "./dom.js";

const box = byId("message");

/** A list of the one message, or an empty list if there is nothing to send. */
export function draft() {
  const text = box.value.trim() ? box.value : "";
  const parts = attachedImages().map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (!parts.length) return text ? [{ role: "user", content: text }] : [];
  if (text) parts.push({ type: "text", text });
  return [{ role: "user", content: parts }];
}

/** Empties the composer. Gives the function that puts the draft back, before whatever was added since. */
export function takeDraft() {
  const text = box.value;
  const images = attachedImages();
  box.value = "";
  setAttachedImages([]);
  return () => {
    box.value = [text, box.value].filter(Boolean).join("\n");
    setAttachedImages([...images, ...attachedImages()]);
  };
}
