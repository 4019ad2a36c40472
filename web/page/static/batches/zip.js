// A zip file of the given files, uncompressed.

const VERSION = 20;
const UTF8_NAMES = 0x800;
const FIRST_OF_1980 = 0x21;
const CRC_STEPS = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});

/** `files` maps each name to a Blob. The format holds at most 65,535 of them, and 4 GiB. */
export async function zip(files) {
  const [entries, directory] = [[], []];
  let offset = 0;
  for (const [path, blob] of files) {
    const name = new TextEncoder().encode(path);
    const crc = crc32(new Uint8Array(await blob.arrayBuffer()));
    const how = short(VERSION, UTF8_NAMES, 0, 0, FIRST_OF_1980);
    const facts = [how, long(crc, blob.size, blob.size), short(name.length, 0)];
    const entry = new Blob([long(0x04034b50), ...facts, name, blob]);
    directory.push(long(0x02014b50), short(VERSION), ...facts, short(0, 0, 0), long(0, offset), name);
    entries.push(entry);
    offset += entry.size;
  }
  const index = new Blob(directory);
  const end = [long(0x06054b50), short(0, 0, files.size, files.size), long(index.size, offset), short(0)];
  return new Blob([...entries, index, ...end]);
}

const short = (...values) => Uint8Array.from(values.flatMap((value) => [value, value >>> 8]));

const long = (...values) => short(...values.flatMap((value) => [value, value >>> 16]));

function crc32(bytes) {
  let crc = -1;
  for (let i = 0; i < bytes.length; i++) crc = CRC_STEPS[(crc ^ bytes[i]) & 255] ^ (crc >>> 8);
  return ~crc;
}
