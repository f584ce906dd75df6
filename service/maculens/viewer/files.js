// Files from the reader's disk. Each is copied, so that it may be moved or renamed afterwards.

const LITTER = /^(\.|thumbs\.db$|desktop\.ini$|dicomdir$)/i;
const promised = (call) => new Promise(call);

async function* walk(entry) {
  if (entry.isFile) return yield [await promised(entry.file.bind(entry)), entry.fullPath.slice(1)];
  const reader = entry.createReader();
  for (let some; (some = await promised(reader.readEntries.bind(reader))).length; ) {
    for (const child of some) if (!LITTER.test(child.name)) yield* walk(child);
  }
}

/** Each file with its path. A drop's items can be read only during its event. */
export async function dropped({ items }) {
  const tops = [...items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = [];
  for (const [entry, file] of tops) {
    if (entry?.isDirectory) for await (const each of walk(entry)) found.push(each);
    else found.push([file, file.name]);
  }
  return found;
}

export const picked = (files) =>
  [...files].filter((file) => !(file.webkitRelativePath && LITTER.test(file.name)))
    .map((file) => [file, file.webkitRelativePath || file.name]);

export async function copied(file, path) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const blob = new Blob([bytes]);
  // A browser turns a JPEG upright as the service does, so zooming can use every pixel of it.
  const url = bytes[0] === 0xff && bytes[1] === 0xd8 ? URL.createObjectURL(blob) : null;
  const name = path.replace(/["\\\r\n]/g, "_"); // a form would change these
  return { name, base: file.name, blob, url, side: "", tags: url && {} };
}

export async function alike(a, b) {
  if (a.base !== b.base || a.blob.size !== b.blob.size) return false;
  const [ours, theirs] = await Promise.all([a, b].map(async ({ blob }) => new Uint8Array(await blob.arrayBuffer())));
  return ours.every((byte, place) => byte === theirs[place]);
}
