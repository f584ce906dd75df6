// The page: files in, the worklist, and the visit that is shown.

import { $, html, report } from "./dom.js";
import { eyeSections } from "./eyes.js";
import { copied, dropped, picked } from "./files.js";
import { saveJson, saveList, saveReport } from "./saving.js";
import { cancel, curlCommand, hasKey, useKey } from "./service.js";
import { sortingControls } from "./sorting.js";
import { aboutOthers, loneResult, nameOf, rankOf, referralOf, signed, verdict } from "./verdict.js";
import { add, changes, failed, retry, visitOf, visits, waiting, work } from "./visits.js";

const UNCLAIMED = "One image clears no patient. For that, give an ID below, say which eye this is, and add the other eye.";
const rows = new WeakMap();
const stale = new Set();
let current, destination, controlled;
let fresh = []; // until the reader picks or touches one, the most urgent of these files is shown
let adding = Promise.resolve();
let additions = 0;

const sorted = () => visits.toSorted((a, b) => rankOf(referralOf(a)) - rankOf(referralOf(b)));

function take(found, { visit, side = "" } = {}) {
  additions++;
  const copyAll = async () => {
    const [listed, unreadable] = [[], []];
    for (const [file, path] of await found) {
      const copy = await copied(file, path).catch(() => void unreadable.push(path));
      if (copy) listed.push(await add({ ...copy, side }, visit));
    }
    if (!visit) fresh = listed;
    if (unreadable.length) throw new Error(`These could not be opened, and are not listed: ${unreadable.join(", ")}`);
  };
  adding = adding.then(() => report("Opening the files…", copyAll)).then(() => {
    additions--;
    refresh();
  });
}

function refresh() {
  const order = sorted();
  const first = order.find((visit) => visit.files.some((file) => fresh.includes(file)));
  const next = first ?? (visits.includes(current) ? current : order[0]);
  if (next !== current || stale.has(current)) show(next);
  const remark = aboutOthers(visits);
  order.forEach((visit, place) => {
    if (!rows.has(visit)) rows.set(visit, html("li", {}, html("button", { click: () => choose(visit) })));
    const [row, referral] = [rows.get(visit), referralOf(visit)];
    const words = [signed(referral), nameOf(visit), remark(visit)];
    if (row.firstChild.textContent !== words.join("")) row.firstChild.replaceChildren(...["strong", "span", "em"].map((tag, n) => html(tag, {}, words[n])));
    row.firstChild.className = referral.action;
    row.firstChild.setAttribute("aria-current", visit === current);
    if ($("list").children[place] !== row) $("list").insertBefore(row, $("list").children[place] ?? null);
  });
  while ($("list").children.length > order.length) $("list").lastChild.remove();
  stale.clear();
  showProgress();
  if (!additions) work();
}

function showProgress() {
  const [left, lost] = [waiting().length, failed()];
  const locked = lost.some(({ problem }) => problem.code === "unauthorized");
  $("progress").textContent = left ? `Analysing… ${left} to go` : lost.length && !locked ? `${lost.length} not analysed` : "";
  $("cancel").hidden = !left;
  $("retry").hidden = !lost.length || locked;
  $("save-list").hidden = !visits.length;
  $("key-label").textContent = hasKey() ? "That key was refused. Enter another." : "This service needs an API key";
  const asking = locked && $("key-form").hidden;
  $("key-form").hidden = !locked;
  if (asking) $("key").select();
}

function choose(visit) {
  [fresh, current] = [[], visit];
  stale.add(visit);
  refresh();
  $("verdict").scrollIntoView({ block: "nearest" });
}

function show(visit) {
  current = visit;
  $("empty").hidden = Boolean(visit);
  $("result").hidden = !visit;
  if (!visit) return;
  const [{ study }, referral] = [visit, referralOf(visit)];
  const lone = loneResult(visit);
  const remarks = lone ? [UNCLAIMED] : [...(study?.unread ?? []), ...(study?.not_assessed ?? [])];
  $("verdict").className = `verdict ${referral.action}`;
  $("verdict").replaceChildren(
    html("p", { class: "who" }, nameOf(visit)),
    ...verdict("h2", referral),
    html("strong", {}, aboutOthers(visits)(visit)),
    ...remarks.map((remark) => html("p", { class: "quiet" }, remark)),
  );
  const pick = (side) => {
    destination = { visit, side };
    $("eye-files").click();
  };
  $("eyes").replaceChildren(...eyeSections(visit, pick));
  showControls(visit);
  $("taking").hidden = !study;
  $("curl").textContent = curlCommand(visit);
}

/** An answer that arrives must not take a field from under the reader's hands. */
function showControls(visit) {
  const focused = $("sorting").contains(document.activeElement) && document.activeElement;
  if (focused && controlled.visit === visit && controlled.version === visit.version) return;
  const settled = visit.files.every(({ tags }) => tags?.study_instance_uid) && !["retake", "failed"].includes(referralOf(visit).action);
  if (!focused) $("filing").open = !settled;
  controlled = { visit, version: visit.version };
  $("sorting").replaceChildren(...sortingControls(visit, (file) => choose(visitOf(file))));
  if (focused) [...$("sorting").querySelectorAll("*")].find((each) => each.ariaLabel === focused.ariaLabel)?.focus();
}

changes.addEventListener("change", ({ detail }) => {
  if (!stale.size) setTimeout(refresh);
  stale.add(detail);
});
for (const id of ["files", "folder", "eye-files"]) {
  $(id).onchange = ({ target }) => {
    take(picked(target.files), id === "eye-files" ? destination : {});
    target.value = "";
  };
}
for (const touch of ["pointerdown", "keydown", "input"]) $("result").addEventListener(touch, () => (fresh = []));
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  $("key-form").hidden = true;
  retry();
};
$("cancel").onclick = cancel;
$("retry").onclick = retry;
$("save-list").onclick = () => saveList(sorted());
$("save-pdf").onclick = () => saveReport(current, "application/pdf", "pdf");
$("save-dicom").onclick = () => saveReport(current, "application/dicom", "dcm");
$("save-json").onclick = () => saveJson(current);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  take(dropped(event.dataTransfer));
};
document.onpaste = ({ clipboardData }) => clipboardData.files.length === 0 || take(picked(clipboardData.files));
window.addEventListener("beforeunload", (event) => visits.length && event.preventDefault());
