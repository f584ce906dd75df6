// What a reader takes away: a visit's reports, and the list.

import { html, report } from "./dom.js";
import { analyse } from "./service.js";
import { aboutOthers, nameOf, referralOf } from "./verdict.js";

const COLUMNS = [
  "patient", "name", "date", "accession_number", "action", "reason",
  "right_eye", "left_eye", "right_eye_reason", "left_eye_reason", "not_read", "files",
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

/** A row speaks for a patient, as the PDF does, so a lone image clears nobody here. */
function cells(visit, remark) {
  const { study } = visit;
  const { action, sentence } = study?.referral ?? referralOf(visit);
  const known = study ?? visit.files[0].tags;
  const eyes = ["R", "L"].map((side) => study?.eyes[side].referral);
  return [
    visit.patient || known?.patient?.id, known?.patient?.name, known?.date, known?.accession_number,
    action, `${sentence} ${remark(visit)}`.trim(),
    ...eyes.map((eye) => eye?.action), ...eyes.map((eye) => eye?.sentence),
    study && [...study.unread, ...study.not_assessed].join(" "),
    visit.files.map(({ name }) => name).join("; "),
  ];
}

export function saveList(visits) {
  // A spreadsheet would run a cell that begins as a formula does. Excel needs the byte order mark.
  const quoted = (cell) => `"${(cell ?? "").replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
  const remark = aboutOthers(visits);
  const rows = [COLUMNS, ...visits.map((visit) => cells(visit, remark))].map((row) => `${row.map(quoted).join()}\r\n`);
  save(new Blob(["\ufeff", ...rows], { type: "text/csv" }), "worklist.csv");
}
