// Each finding's answer, probability, interval and histogram, beside the switch for its map.

import { html, svg } from "./dom.js";
import { findingsOf, percent } from "./verdict.js";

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

function table(entries, switchFor) {
  const headings = ["Finding and its map", "Answer", "Probability", "Passes"];
  const row = ([name, finding]) => html(
    "tr", { class: finding.present && !finding.uncertain && name !== "normal" ? "present" : "" },
    html("th", { scope: "row" }, switchFor(name) ?? finding.display),
    html("td", { class: "answer" }, finding.uncertain ? "Possible" : finding.present ? "Found" : "Not found"),
    html("td", {}, percent(finding.probability),
      html("span", { class: "quiet" }, `${finding.interval.map((p) => Math.round(100 * p)).join("–")}%`)),
    html("td", {}, histogram(finding)),
  );
  return entries.length > 0 && html(
    "table", {},
    html("thead", {}, html("tr", {}, ...headings.map((text) => html("th", { scope: "col" }, text)))),
    html("tbody", {}, ...entries.map(row)),
  );
}

/** What was found or is in doubt comes first. The rest is folded away. */
export function findingTables(result, switchFor) {
  if (!result.diagnosis) return [];
  const weight = ([name, { probability }]) => (name === result.deciding_finding ? 2 : probability);
  const entries = Object.entries(findingsOf(result)).filter(([name]) => name !== "normal").sort((a, b) => weight(b) - weight(a));
  const flagged = entries.filter(([name, f]) => f.present || f.uncertain || name === result.deciding_finding);
  const others = entries.filter((entry) => !flagged.includes(entry));
  const grade = ({ display, name, uncertain }) => html("p", {}, `${display}: ${name.toLowerCase()}${uncertain ? ", uncertain" : ""}.`);
  return [
    table(flagged, switchFor),
    ...Object.values(result.grades).map(grade),
    html(
      "details", {},
      html("summary", {}, `${others.length} ${flagged.length ? "further " : ""}findings that were looked for`),
      table(others, switchFor),
    ),
    html("p", { class: "quiet" },
      `Ranges hold 90% of ${result.passes} dropout passes. Histograms run from 0 to 100%: ` +
      "the dotted line is the median, and the solid line the threshold for a confident answer."),
  ];
}
