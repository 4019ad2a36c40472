// What the user chose or dropped, as the one file that is uploaded: a table, or a zip of images.

import { asJpeg } from "../drawing/jpeg.js";
import { bytes, counted, number } from "../drawing/wording.js";
import { zip } from "./zip.js";

const MAX_TABLE_BYTES = 50 * 2 ** 20;
const MAX_IMAGES_BYTES = 100 * 2 ** 20;
const MAX_IMAGES = 10_000;
// A photo that is larger than this is scaled down, so that a few hundred fit a batch.
const SMALL_BYTES = 2 ** 20;
const MAX_PIXELS = 4_000_000;
const IMAGE = /\.(jpe?g|jfif|png|webp|gif)$/i;
const ONE_KIND = "Choose one table, or any number of JPEG, PNG, WebP or GIF images.";

/** Returns the `file`, and for images also `images`: those that the browser has, by name. */
export async function sourceOf(files, tell) {
  if (files.some(({ name }) => IMAGE.test(name))) return pack(files, tell);
  const [file] = files;
  if (files.length > 1 || file.type.startsWith("image/")) throw new Error(ONE_KIND);
  const isZip = /\.zip$/i.test(file.name);
  const most = isZip ? MAX_IMAGES_BYTES : MAX_TABLE_BYTES;
  if (file.size > most) throw new Error(`The file may have ${bytes(most)}. Split it.`);
  return { file, images: isZip ? new Map() : null };
}

async function pack(files, tell) {
  if (files.length > MAX_IMAGES) throw new Error(`A batch may have ${number(MAX_IMAGES)} images. Choose fewer.`);
  const images = new Map();
  let size = 0;
  for (const file of files) {
    tell(`Preparing ${number(images.size + 1)} of ${number(files.length)}…`);
    // Any other file goes by its name alone, and the preview then says that it is left out.
    const blob = IMAGE.test(file.name) ? await scaled(file) : new Blob();
    images.set(unused(file.name, images), blob);
    // The zip file has each name twice, in two headers.
    if ((size += blob.size + 2 * (new Blob([file.name]).size + 50)) > MAX_IMAGES_BYTES) {
      const fit = `the first ${number(images.size - 1)} of these`;
      throw new Error(`A batch may have ${bytes(MAX_IMAGES_BYTES)} of images, which is ${fit}. Choose fewer.`);
    }
  }
  const count = files.filter(({ name }) => IMAGE.test(name)).length;
  return { file: new File([await zip(images)], `${counted(count, "image")}.zip`), images };
}

function unused(name, taken) {
  let free = name;
  for (let n = 2; taken.has(free); n++) free = name.replace(/(\.\w+)?$/, ` (${n})$1`);
  return free;
}

/** An image that the browser cannot read goes as it is, and its row then has the server's reason. */
async function scaled(file) {
  const bitmap = file.size > SMALL_BYTES && (await createImageBitmap(file).catch(() => null));
  if (!bitmap) return file;
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const smaller = await asJpeg(bitmap, scale);
  return smaller.size < file.size ? smaller : file;
}
