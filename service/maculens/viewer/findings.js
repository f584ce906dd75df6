// Each finding's answer, probability, interval and histogram.

import { html, svg } from "./dom.js";
import { percent } from "./verdict.js";

function histogram({ histogram: counts, probability, present, threshold }) {
  // The threshold is on the support for the answer given, so for an absent finding it is mirrored.
  const limit = present ? threshold : 1 - threshold;
  const line = (kind, p) => svg("line", { class: kind, x1: 100 * p, x2: 100 * p, y1: 0, y2: 30 });
  const width = 100 / counts.length;
  const bars = counts.map((count, bin) => {
    const height = (26 * count) / Math.max(...counts);
    return svg("rect", { x: bin * width, y: 30 - height, width: width - 0.5, height });
  });
  const label = `Median ${percent(probability)}; confident ${present ? "from" : "up to"} ${percent(limit)}`;
  return svg(
    "svg", { class: "histogram", viewBox: "0 0 100 30", preserveAspectRatio: "none", role: "img" },
    svg("title", {}, label),
    ...bars,
    svg("line", { class: "axis", x1: 0, x2: 100, y1: 30, y2: 30 }),
    line("threshold", limit),
    line("median", probability),
  );
}

function row([name, finding]) {
  const answer = finding.present ? "Present" : "Absent";
  return html(
    "tr", { class: finding.present && name !== "normal" ? "present" : "" },
    html("th", { scope: "row" }, finding.display),
    html("td", { class: "answer" }, finding.uncertain ? "Uncertain" : answer,
      finding.uncertain && html("span", { class: "quiet" }, `called ${answer.toLowerCase()}`)),
    html("td", {}, percent(finding.probability),
      html("span", { class: "quiet" }, `${finding.interval.map((p) => Math.round(100 * p)).join("–")}%`)),
    html("td", {}, histogram(finding)),
  );
}

function table(title, findings) {
  const rows = Object.entries(findings).sort(([, a], [, b]) => b.probability - a.probability);
  const headings = [title, "Answer", "Probability", "Passes"].map((text) => html("th", { scope: "col" }, text));
  return rows.length > 0 &&
    html("table", {}, html("thead", {}, html("tr", {}, ...headings)), html("tbody", {}, ...rows.map(row)));
}

export function findingTables(result) {
  if (!result.diagnosis) return [];
  const missing = result.not_assessed.join(", ").replaceAll("_", " ");
  return [
    table("Condition", result.classes),
    table("Lesion", result.lesions),
    missing && html("p", {}, `Not assessed: ${missing}.`),
    html("p", { class: "quiet" },
      `Ranges hold 90% of ${result.passes} dropout passes. Histograms run from 0 to 100%: ` +
      "the dotted line is the median, and the solid line the threshold for a confident answer."),
  ].filter(Boolean);
}
