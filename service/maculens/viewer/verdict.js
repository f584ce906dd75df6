// What is to be done. The sentences are the service's own, as in its reports.

import { html } from "./dom.js";

export const EYES = { R: "Right eye", L: "Left eye", "": "Eye not stated" };
export const percent = (p) => (p > 0.995 ? ">99%" : p < 0.005 ? "<1%" : `${Math.round(100 * p)}%`);
export const findingsOf = (result) => ({ ...result.classes, ...result.lesions });

// In the list's order. The sign repeats the colour, for readers who can't see it.
const SIGNS = { urgent: "‼", refer: "!", review: "?", failed: "✕", retake: "↻", waiting: "…", none: "✓" };
export const rankOf = ({ action }) => Object.keys(SIGNS).indexOf(action);
export const signed = ({ action, title }) => `${SIGNS[action]} ${title}`;

/** One file, of which nobody has said whose it is. It gets its own answer, and clears no patient. */
export function loneResult({ study, patient, eyes }) {
  const alone = study?.instances.length === 1 && !(patient || eyes || study.study_instance_uid || study.patient.id);
  return alone ? study.instances[0].result : null;
}

export function referralOf(visit) {
  const { study, problem } = visit;
  if (problem) return { action: "failed", title: "Not analysed", sentence: problem.message };
  if (!study) return { action: "waiting", title: "Waiting", sentence: "It has no answer yet." };
  const lone = loneResult(visit)?.referral;
  return lone ? { ...lone, title: lone.required ? lone.title : `${lone.title} from this image` } : study.referral;
}

export function nameOf({ study, patient, files }) {
  const known = study ?? files[0].tags;
  const who = [known?.patient?.name, patient || known?.patient?.id].filter(Boolean);
  const what = files.length > 1 ? `${files[0].name} and ${files.length - 1} more` : files[0].name;
  return [...(who.length ? who : [what]), known?.date].filter(Boolean).join(" · ");
}

const idOf = ({ study, patient }) => (patient || study?.patient.id)?.toLowerCase();

/** A camera and a scanner may each open a study for one visit. Returns what to add to each. */
export function aboutOthers(visits) {
  const gravest = new Map();
  const graver = (referral, than) => rankOf(referral) < rankOf(than);
  for (const visit of visits.filter(idOf)) {
    const [own, known] = [referralOf(visit), gravest.get(idOf(visit))];
    if (!known || graver(own, known)) gravest.set(idOf(visit), own);
  }
  return (visit) => {
    const other = gravest.get(idOf(visit));
    return other && graver(other, referralOf(visit)) ? `Another entry for this patient says: ${other.title.toLowerCase()}.` : "";
  };
}

export const verdict = (heading, referral, prefix = "") => [
  html(heading, {}, prefix, signed(referral)),
  html("p", {}, referral.sentence),
];
