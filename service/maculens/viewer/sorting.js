// The controls with which a reader says whose each file is, and of which eye.

import { html } from "./dom.js";
import { EYES, nameOf, referralOf } from "./verdict.js";
import { change, move, remove, visits } from "./visits.js";

function select(label, options, value, chosen) {
  const element = html(
    "select", { "aria-label": label, change: () => chosen(element.value) },
    ...options.map(([key, text]) => html("option", { value: key }, text)),
  );
  element.value = value;
  return element;
}

function fileRow(visit, file, follow) {
  const tagged = file.tags?.laterality;
  const others = visits.filter((other) => other !== visit);
  const homes = [["", "Move to…"], ...(visit.files.length > 1 ? [["own", "a patient of its own"]] : []), ...others.map((other) => `${nameOf(other)} (${referralOf(other).title.toLowerCase()})`).entries()];
  const setSide = (side) => {
    file.side = side;
    change(visit);
  };
  const setHome = (place) => {
    move(file, others[place]);
    if (!visit.files.length) follow(file);
  };
  return html(
    "li", {},
    html("span", {}, file.name),
    tagged && !file.side ? html("span", {}, EYES[tagged]) : select(`Eye of ${file.name}`, Object.entries(EYES), file.side, setSide),
    homes.length > 1 && select(`Move ${file.name}`, homes, "", setHome),
    html("button", { "aria-label": `Remove ${file.name}`, click: () => remove(visit, [file]) }, "Remove"),
  );
}

/** `follow(file)` shows the visit that the last file has moved to. */
export function sortingControls(visit, follow) {
  const tagged = visit.files.some(({ tags }) => tags?.patient?.id);
  const patient = html("input", {
    "aria-label": "Patient ID", maxlength: 64, value: visit.patient, change: () => change(visit, { patient: patient.value.trim() }),
  });
  const expected = [["", "Both eyes"], ["R", "The right eye only"], ["L", "The left eye only"]];
  return [
    html(
      "div", { class: "tools" },
      (!tagged || visit.patient) && html("label", {}, "Patient ID", patient),
      html("label", {}, "Expected", select("Eyes expected", expected, visit.eyes, (eyes) => change(visit, { eyes }))),
      visit.files.length > 1 && html("button", { click: () => remove(visit, visit.files) }, "Remove this patient"),
    ),
    html("ul", {}, ...visit.files.map((file) => fileRow(visit, file, follow))),
  ];
}
