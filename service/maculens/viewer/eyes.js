// A visit's right and left eye, side by side. A panel is kept, and with it its zoom and its maps.

import { html, report } from "./dom.js";
import { imagePanel } from "./image.js";
import { analyse } from "./service.js";
import { EYES, loneResult, signed, verdict } from "./verdict.js";

function panelOf(visit, place) {
  const { instances } = visit.study;
  const { result, note, file: name, laterality } = instances[place];
  if (!result) return html("p", {}, note);
  const names = instances.filter((each, n) => n === place || each.part_of === place).map((each) => each.file);
  const files = visit.files.filter((file) => names.includes(file.name));
  const explain = () => report("Explaining…", async () => {
    const study = await analyse({ files }, { explain: true });
    const [read, ...halves] = study.instances.filter((each) => each.part_of === null);
    const { result: explained, note: why } = halves.find((each) => each.laterality === laterality) ?? read;
    if (!explained?.explanation) throw new Error(why);
    return explained.explanation;
  });
  const file = files.find((each) => each.name === name);
  const key = [result.source.sha256, result.model?.sha256, result.frames && laterality].join();
  return ((file.panels ??= {})[key] ??= imagePanel(result, result.frames ? null : file.url, explain));
}

function images(visit, places, side) {
  const { study } = visit;
  const shown = html("div", { class: "shown" });
  const choose = (place) => {
    visit.shown[side] = place;
    tabs.forEach((tab, n) => tab.setAttribute("aria-current", places[n] === place));
    const { result } = study.instances[place];
    const { sentence } = result?.referral ?? {};
    const own = sentence && sentence !== study.eyes[side]?.referral?.sentence && html("p", {}, sentence);
    shown.replaceChildren(...[own, panelOf(visit, place)].filter(Boolean));
  };
  const tabs = places.map((place) => {
    const { file, result } = study.instances[place];
    const { action, title } = result?.referral ?? { action: "failed", title: "Not read" };
    return html("button", { class: action, click: () => choose(place) }, html("strong", {}, signed({ action, title })), html("span", {}, file));
  });
  choose(visit.shown[side] ?? places[0]);
  return [places.length > 1 && html("div", { class: "tabs screen" }, ...tabs), shown];
}

/** `pick(side)` lets the reader add files of that eye. */
export function eyeSections(visit, pick) {
  const { study } = visit;
  if (!study) return [];
  if (loneResult(visit)) return [html("section", { class: "eye wide" }, panelOf(visit, 0))];
  const loose = [...study.instances.keys()].filter((n) => {
    const { laterality, outcome, part_of: whole } = study.instances[n];
    return !laterality && outcome !== "skipped" && whole === null;
  });
  const eye = (side) => {
    const { referral, images: places } = study.eyes[side];
    const said = referral ? verdict("h3", referral, `${EYES[side]}: `) : [html("h3", {}, `${EYES[side]}: not expected`)];
    return html(
      "section", { class: "eye", "aria-label": EYES[side] },
      html("div", { class: `verdict ${referral?.action ?? "waiting"}` }, ...said),
      ...(places.length ? images(visit, places, side) : []),
      html("button", { class: "screen", click: () => pick(side) }, `Add images of the ${EYES[side].toLowerCase()}`),
    );
  };
  const unsided = loose.length > 0 && html(
    "section", { class: "eye wide", "aria-label": EYES[""] },
    html("h3", {}, `${EYES[""]}: it can refer this patient, and clears no eye`), ...images(visit, loose, ""),
  );
  return [eye("R"), eye("L"), unsided].filter(Boolean);
}
