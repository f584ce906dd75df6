// Calls to the service. The URLs are relative, so the page works under any path prefix.

const HEAD = 4e6; // bytes that hold a file's tags
const FIELDS = { R: "right", L: "left", "": "file" };
const underway = new Set();
let key = "";

export class Problem extends Error {
  constructor(code, detail) {
    super(detail);
    this.code = code;
  }
}

export const hasKey = () => key !== "";

export function useKey(value) {
  // A header holds bytes, and curl would send these.
  key = String.fromCharCode(...new TextEncoder().encode(value.trim()));
}

export function cancel() {
  for (const controller of underway) controller.abort(new Problem("cancelled", "It was cancelled."));
}

/** The reply's body. It has a minute, and a second more for each megabyte that is sent. */
async function post(path, body, bytes, accept = "application/json") {
  const controller = new AbortController();
  const late = new Problem("unreachable", "The service did not answer in time.");
  const timer = setTimeout(() => controller.abort(late), 60_000 + bytes / 1000);
  const request = { method: "POST", headers: { accept, ...(key && { "x-api-key": key }) }, body, signal: controller.signal };
  underway.add(controller);
  try {
    for (let tries = 1; ; tries++) {
      const reply = await fetch(path, request);
      if (reply.ok) return await (accept === "application/json" ? reply.json() : reply.blob());
      const { code, detail } = await reply.json();
      if (reply.status !== 503 || tries === 4) throw new Problem(code, detail);
      await new Promise((done) => setTimeout(done, 1000 * tries));
    }
  } catch (error) {
    throw controller.signal.reason ?? (error instanceof Problem ? error : new Problem("unreachable", "The service cannot be reached."));
  } finally {
    clearTimeout(timer);
    underway.delete(controller);
  }
}

export const identify = ({ blob }) => post("v1/identify", blob.slice(0, HEAD, "application/octet-stream"), HEAD);

function studyUrl({ files, eyes }, explain = false) {
  const query = { histograms: true, preview: files.some((file) => !file.url), explain, ...(eyes && { eyes }) };
  return new URL(`v1/analyze/study?${new URLSearchParams(query)}`, document.baseURI).href;
}

export function analyse(visit, { accept, explain } = {}) {
  const form = new FormData();
  for (const { side, blob, name } of visit.files) form.append(FIELDS[side], blob, name);
  if (visit.patient) form.append("patient_id", visit.patient);
  const bytes = visit.files.reduce((sum, { blob }) => sum + blob.size, 0);
  return post(studyUrl(visit, explain), form, bytes, accept);
}

export function curlCommand(visit) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    "curl",
    key && '-H "X-API-Key: $MACULENS_KEY"',
    ...visit.files.map(({ side, name }) => `-F ${quoted(`${FIELDS[side]}=@"./${name}";filename="${name}"`)}`),
    visit.patient && `--form-string ${quoted(`patient_id=${visit.patient}`)}`,
    quoted(studyUrl(visit)),
  ].filter(Boolean).join(" ");
}
