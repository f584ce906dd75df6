// Files in, the list of results, and the one that is shown.

import { $, html } from "./dom.js";
import { findingTables } from "./findings.js";
import { analyse, curlCommand, post, useKey } from "./service.js";
import { showPicture } from "./stage.js";
import { urgency, verdict } from "./verdict.js";

const waiting = [];
const entries = [];
let current, chosen, working;

async function add(files) {
  waiting.push(...files);
  if (working) return;
  [working, chosen] = [true, false];
  const added = [];
  while (waiting.length) {
    const [file] = waiting;
    $("progress").textContent = `Analysing… ${waiting.length} to go`;
    const result = await analyse(file);
    $("key-form").hidden = result.code !== "unauthorized";
    if (result.code === "unauthorized") {
      $("key").focus();
      break;
    }
    waiting.shift();
    added.push(await listed(file, result));
    // Until the reader picks one, show the most urgent of the new files.
    const first = entries.find((entry) => added.includes(entry));
    if (!chosen && first !== current) show(first);
  }
  $("progress").textContent = waiting.length ? "A valid key is needed." : "";
  working = false;
}

async function listed(file, result) {
  const entry = { file, result };
  // A browser turns a JPEG upright as the service does, so zooming can use every pixel of it.
  if (result.preview && (await file.slice(0, 2).arrayBuffer().then((b) => new DataView(b).getUint16(0))) === 0xffd8) {
    entry.original = URL.createObjectURL(file);
  }
  const { tone, title, rank } = urgency(result);
  const click = () => {
    chosen = true;
    show(entry);
  };
  entry.button = html("button", { class: tone, click }, html("strong", {}, title), html("span", {}, file.name));
  const place = entries.filter((other) => urgency(other.result).rank <= rank).length;
  entries.splice(place, 0, entry);
  $("list").insertBefore(html("li", {}, entry.button), $("list").children[place] ?? null);
  return entry;
}

function show(entry) {
  current = entry;
  const { file, result } = entry;
  for (const other of entries) other.button.setAttribute("aria-current", other === entry);
  $("empty").hidden = true;
  $("result").hidden = false;
  $("verdict").className = urgency(result).tone;
  $("verdict").replaceChildren(...verdict(file.name, result));
  $("findings").replaceChildren(...findingTables(result));
  $("picture").hidden = !result.preview;
  if (result.preview) showPicture(entry, () => explain(entry));
  $("save-dicom").hidden = !result.source?.sop_instance_uid;
  $("curl").textContent = curlCommand(file, result);
  const { model, source } = result;
  $("provenance").textContent = [
    model && `Model ${model.name} ${model.version} (${model.sha256.slice(0, 12)})`,
    source && `file ${source.sha256.slice(0, 12)}, ${source.width}×${source.height}`,
    source?.sop_instance_uid && `instance ${source.sop_instance_uid}`,
  ].filter(Boolean).join(" · ");
}

async function explain(entry) {
  $("progress").textContent = "Explaining…";
  const { explanation, detail } = await analyse(entry.file, { explain: true });
  $("progress").textContent = explanation ? "" : detail;
  entry.result.explanation = explanation ?? null;
  $("curl").textContent = curlCommand(current.file, current.result);
  return explanation;
}

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

$("save-json").onclick = () =>
  save(new Blob([JSON.stringify(current.result, null, 1)]), `${current.file.name}.json`);
$("save-dicom").onclick = async () => {
  const { file } = current;
  const reply = await post(file, { accept: "application/dicom" });
  if (reply.ok) save(await reply.blob(), `${file.name}.report.dcm`);
  else $("progress").textContent = (await reply.json()).detail;
};
$("print").onclick = () => print();
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  add([]);
};
$("files").onchange = ({ target }) => {
  add([...target.files]);
  target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  add([...event.dataTransfer.files]);
};
document.onpaste = ({ clipboardData }) => clipboardData.files.length === 0 || add([...clipboardData.files]);
