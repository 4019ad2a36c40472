// The images of the message that is being written, which are pasted, dropped or chosen.

import { onDrop } from "../drawing/drop.js";
import { find, make, write } from "../drawing/elements.js";
import { asJpeg } from "../drawing/jpeg.js";
import { bytes } from "../drawing/wording.js";

const MAX_IMAGES = 8;
const MAX_FILE_BYTES = 50 * 2 ** 20;
// Each turn sends all of a chat's images again, so a larger one is shrunk to a JPEG.
const KEPT = { types: /^image\/(jpeg|png|webp|gif)$/, bytes: 2 ** 20, edge: 2048 };

const form = find("#ask");
const list = find("#attached");
const chooser = find("#choose-images");
export let attached = [];
export let attaching = Promise.resolve();

export function setAttached(images) {
  attached = images;
  const items = images.map((image, index) => {
    const remove = make("button", { type: "button", className: "small" }, "Remove");
    remove.addEventListener("click", () => {
      setAttached(attached.toSpliced(index, 1));
      form.elements.message.focus();
    });
    return make("li", {}, picture(image), remove);
  });
  list.replaceChildren(...items);
  form.dispatchEvent(new Event("input"));
}

export function picture(blob) {
  const image = make("img", { src: URL.createObjectURL(blob), alt: "Your image" });
  image.addEventListener("load", () => URL.revokeObjectURL(image.src));
  return image;
}

function attach(files) {
  const add = async (file) => {
    if (attached.length >= MAX_IMAGES) throw new Error(`A message takes ${MAX_IMAGES} images.`);
    const image = await prepared(file);
    setAttached([...attached, image]);
  };
  const complain = ({ message }) => write(find("#chat-error"), message);
  complain({ message: "" });
  for (const file of files) attaching = attaching.then(() => add(file)).catch(complain);
}

async function prepared(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over ${bytes(MAX_FILE_BYTES)}.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as an image. Use a JPEG, PNG, WebP or GIF.`);
  });
  const scale = Math.min(1, KEPT.edge / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= KEPT.bytes && KEPT.types.test(file.type)) {
    // A File is only a reference, and what it names may be moved or changed.
    return new Blob([await file.arrayBuffer()], { type: file.type });
  }
  return asJpeg(bitmap, scale);
}

find("#add-image").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach(chooser.files);
  chooser.value = "";
});
form.elements.message.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with the text.
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach(files);
});
onDrop(find("#chat"), ({ files }) => attach(files));
