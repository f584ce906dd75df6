// What a reader takes away: a visit's reports, and the list.

import { html, report } from "./dom.js";
import { analyse } from "./service.js";
import { loneResult, nameOf, referralOf } from "./verdict.js";

const COLUMNS = [
  "patient", "name", "date", "accession_number", "action", "reason",
  "right_eye", "left_eye", "right_eye_reason", "left_eye_reason", "files",
];

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

const stem = (visit) => nameOf(visit).replace(/[^\p{L}\p{N}-]+/gu, "_").slice(0, 100);

export const saveReport = (visit, accept, suffix) =>
  report("Making the report…", async () => save(await analyse(visit, { accept }), `${stem(visit)}.${suffix}`));

export const saveJson = (visit) => save(new Blob([JSON.stringify(visit.study, null, 1)]), `${stem(visit)}.json`);

function cells(visit) {
  const { action, sentence } = referralOf(visit);
  const known = visit.study ?? visit.files[0].tags;
  const lone = loneResult(visit);
  const eyes = ["R", "L"].map((side) => !lone && visit.study?.eyes[side].referral);
  return [
    visit.patient || known?.patient?.id, known?.patient?.name, known?.date, known?.accession_number,
    action, [sentence, ...(lone?.notes ?? [])].join(" "),
    ...eyes.map((eye) => eye?.action), ...eyes.map((eye) => eye?.sentence),
    visit.files.map(({ name }) => name).join("; "),
  ];
}

export function saveList(visits) {
  // A spreadsheet would run a cell that begins as a formula does. Excel needs the byte order mark.
  const quoted = (cell) => `"${(cell ?? "").replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const rows = [COLUMNS, ...visits.map(cells)].map((row) => `${row.map(quoted).join()}\r\n`);
  save(new Blob(["\ufeff", ...rows], { type: "text/csv" }), "worklist.csv");
}
