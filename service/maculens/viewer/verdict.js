// A result in plain words: the referral first, then the diagnosis.

import { html } from "./dom.js";

export const percent = (p) => (p > 0.995 ? ">99%" : p < 0.005 ? "<1%" : `${Math.round(100 * p)}%`);
export const findingsOf = (result) => ({ ...result.classes, ...result.lesions });

/** `rank` sorts the most urgent first. The sign repeats the colour, for readers who can't see it. */
export function urgency({ code, status, referral }) {
  if (code) return { rank: 4, tone: "unread", title: "✕ Not analysed" };
  if (status === "ungradable") return { rank: 4, tone: "unread", title: "? Ungradable: retake or refer" };
  if (status === "unsupported") return { rank: 5, tone: "unread", title: "? Not a supported picture" };
  if (!referral.required) return { rank: 6, tone: "clear", title: "✓ No referral from this image" };
  if (referral.priority === "urgent") return { rank: 0, tone: "urgent", title: "‼ Refer urgently" };
  if (!referral.reasons.includes("disease")) return { rank: 3, tone: "refer", title: "! Refer for review" };
  if (referral.priority === "routine") return { rank: 2, tone: "refer", title: "! Refer, routine" };
  return { rank: 1, tone: "refer", title: "! Refer" };
}

function reasons(result) {
  const { reasons, priority } = result.referral;
  const names = (entries) => entries.map(([, finding]) => finding.display).join("; ");
  const found = Object.entries(findingsOf(result)).filter(([name, f]) => f.present && name !== "normal");
  const unsure = Object.entries(result.classes).filter(([, f]) => f.uncertain);
  return [
    reasons.includes("disease") && `Found: ${names(found)}.`,
    reasons.includes("uncertain") && `The model is unsure about: ${names(unsure)}.`,
    reasons.includes("ungradable") && "Part of the volume could not be read.",
    priority === "undetermined" && "It cannot tell how urgent this is.",
    !reasons.length && "The model is confident that it shows none of the assessed findings.",
  ].filter(Boolean).join(" ");
}

export function verdict(name, result) {
  const { diagnosis } = result;
  const facts = [
    name,
    { photograph: "fundus photograph", b_scan: "one OCT B-scan, which does not speak for the eye", volume: "OCT volume" }[result.scope],
    result.scope && ({ L: "left eye", R: "right eye" }[result.laterality] ?? "eye not stated"),
  ];
  const support = diagnosis?.supported_by.map((lesion) => result.lesions[lesion].display.toLowerCase());
  return [
    html("h2", {}, urgency(result).title),
    html("p", {}, diagnosis ? reasons(result) : result.detail),
    diagnosis && html(
      "p", { class: "diagnosis" },
      html("strong", {}, diagnosis.display),
      `, probability ${percent(diagnosis.probability)}`,
      support.length > 0 && `, supported by ${support.join(", ")}`,
    ),
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
  ].filter(Boolean);
}
