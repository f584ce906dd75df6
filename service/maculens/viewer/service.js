// Calls to the service. The URL is relative, so the page works under any path prefix.

const ANALYZE = new URL("v1/analyze?histograms=true&preview=true", document.baseURI).href;
let key = "";

export function useKey(value) {
  key = value.trim();
}

export async function post(file, { explain = false, accept = "application/json" } = {}) {
  const headers = { accept, "content-type": "application/octet-stream" };
  if (key) headers["x-api-key"] = key;
  for (let tries = 1; ; tries++) {
    const reply = await fetch(`${ANALYZE}&explain=${explain}`, { method: "POST", headers, body: file });
    if (reply.status !== 503 || tries === 5) return reply;
    await new Promise((done) => setTimeout(done, 1000 * tries));
  }
}

/** A result, or a problem. */
export async function analyse(file, options) {
  try {
    return await (await post(file, options)).json();
  } catch {
    return { code: "unreachable", detail: "The service gave no usable reply. Try again." };
  }
}

export function curlCommand(file, result) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const url = `${ANALYZE}&explain=${Boolean(result.explanation)}`;
  const header = key ? ' -H "X-API-Key: $MACULENS_KEY"' : "";
  return `curl${header} --data-binary ${quoted(`@./${file.name}`)} ${quoted(url)}`;
}
