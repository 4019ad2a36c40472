// An image as a JPEG file of another size, on white where it was transparent.

const QUALITY = 0.9;

export function asJpeg(bitmap, scale) {
  const size = [bitmap.width, bitmap.height].map((side) => Math.round(side * scale) || 1);
  const canvas = new OffscreenCanvas(...size);
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, ...size);
  context.drawImage(bitmap, 0, 0, ...size);
  bitmap.close();
  return canvas.convertToBlob({ type: "image/jpeg", quality: QUALITY });
}
