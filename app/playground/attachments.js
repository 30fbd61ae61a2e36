// The images of the message that is being written. They come by paste, by drop or from the file picker.

import { byId, element } from "./dom.js";
import { canSee } from "./model.js";
import { reporting } from "./problem.js";

const MOST_MIB = 20;
const picker = byId("image-files");
const TYPES = picker.accept.split(",");
// Each has its file's `name`, and a data `url`.
let images = [];
let reading = Promise.resolve();

export const attachedImages = () => images;
/** Resolves once the files that were given so far are attached or refused. */
export const attachmentsRead = () => reading;

export function setAttachedImages(next) {
  images = next;
  byId("attachments").replaceChildren(...images.map(thumbnail));
}

function thumbnail(image) {
  const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}` }, "×");
  remove.onclick = () => {
    setAttachedImages(images.filter((each) => each !== image));
    byId("message").focus();
  };
  return element("li", {}, element("img", { src: image.url, alt: image.name, title: image.name }), remove);
}

/** One file is read after another, so that the images keep their order. */
function attach(fileList) {
  const files = [...fileList];
  reading = reading.then(() => attachInOrder(files));
  byId("message").focus();
}

const attachInOrder = reporting(async (files) => {
  if (!canSee()) throw new Error("This model takes no images.");
  const refusals = [];
  for (const file of files) {
    try {
      const url = await readImage(file);
      setAttachedImages([...images, { name: file.name, url }]);
    } catch (error) {
      refusals.push(`${file.name}: ${error.message}`);
    }
  }
  if (refusals.length) throw new Error(refusals.join(" "));
});

/** The file's own bytes, as a data URL. */
async function readImage(file) {
  if (!TYPES.includes(file.type)) throw new Error("Give a PNG, JPEG, WebP or GIF image.");
  if (file.size > MOST_MIB * 2 ** 20) throw new Error(`The page takes images of up to ${MOST_MIB} MiB.`);
  const reader = new FileReader();
  const probe = new Image();
  await new Promise((resolve, reject) => {
    reader.onload = () => (probe.src = reader.result);
    probe.onload = resolve;
    reader.onerror = probe.onerror = () => reject(new Error("It can't be read as an image."));
    reader.readAsDataURL(file);
  });
  return reader.result;
}

byId("add-image").onclick = () => picker.click();
picker.onchange = () => {
  attach(picker.files);
  picker.value = ""; // Or the same file could not be picked again.
};

addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  const isText = types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isText) return;
  event.preventDefault();
  attach(files);
});

// Every file is caught, whatever the model, since the browser would leave the chat to open it.
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  byId("composer").classList.toggle("dropping", canSee());
});
addEventListener("dragleave", () => byId("composer").classList.remove("dropping"));
addEventListener("drop", (event) => {
  byId("composer").classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
