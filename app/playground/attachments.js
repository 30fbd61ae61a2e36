// The images of the message that is being written. They come by paste, by drop or from the file picker.

import { byId, element } from "./dom.js";
import { maySee } from "./model.js";
import { reporting, showProblem } from "./problem.js";
import { server } from "./status.js";

const MAX_MIB = 20;
const picker = byId("image-files");
const TYPES = picker.accept.split(",");
let images = [];
let reading = Promise.resolve();

/** An image as a part of a message. Only its data `url` is sent; `name` and `size` are its file's. */
export class Attachment {
  constructor(name, size, url, id = Math.random().toString(36)) {
    Object.assign(this, { name, size, url, id });
  }

  toJSON() {
    return { type: "image_url", image_url: { url: this.url } };
  }
}

export const attachedImages = () => images;
/** Resolves once the files that were given so far are attached or refused. */
export const attachmentsRead = () => reading;

export function setAttachedImages(next) {
  images = next;
  byId("attachments").replaceChildren(...images.map(thumbnail));
  byId("attachments").dispatchEvent(new Event("input", { bubbles: true }));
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
  if (!maySee()) throw new Error("This model takes no images.");
  const refusals = [];
  for (const file of files) {
    try {
      const url = await readImage(file);
      setAttachedImages([...images, new Attachment(file.name, file.size, url)]);
    } catch (error) {
      refusals.push(`${file.name}: ${error.message}`);
    }
  }
  if (refusals.length) throw new Error(refusals.join(" "));
});

/** The file's own bytes, as a data URL. */
async function readImage(file) {
  if (!TYPES.includes(file.type)) throw new Error("Give a PNG, JPEG, WebP or GIF image.");
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`The page takes images of up to ${MAX_MIB} MiB.`);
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

// Images that came before the model was known stay, for the user to remove.
server.addEventListener("back", () => {
  if (maySee() || !images.length) return;
  showProblem(new Error(`This model takes no images. Remove ${images.map(({ name }) => name).join(", ")}.`));
});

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
  byId("composer").classList.toggle("dropping", maySee());
});
addEventListener("dragleave", () => byId("composer").classList.remove("dropping"));
addEventListener("drop", (event) => {
  byId("composer").classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
