// The image and its maps. The SVG's units are the original's pixels, so each map's box registers it.

import { $, html, svg } from "./dom.js";
import { findingsOf, percent, urgency } from "./verdict.js";

// None is a lesion's own red or yellow. They differ in lightness too, and each peak is named.
const COLOURS = ["#00e5ff", "#3d5bff", "#00d67a", "#ffffff"];
const MAGENTA = "#ff00ff";
const stage = $("stage");
let entry, layers, view, explain;

export function showPicture(shown, requestExplanation) {
  [entry, explain] = [shown, requestExplanation];
  const { result } = entry;
  const mapped = Object.entries(findingsOf(result)).filter(([name, f]) => f.map && name !== "normal");
  // Present lesions come first. Only one starts switched on, since several would hide the retina.
  const rank = ([name, f]) => f.present * (1 + (name in result.lesions));
  layers = mapped
    .sort((a, b) => rank(b) - rank(a))
    .map(([, f], index) => ({ ...f, on: f.present && index === 0, colour: COLOURS[index % COLOURS.length] }));
  layers.unshift({ display: "Deep Taylor: the pixels behind the diagnosis", colour: MAGENTA, map: result.explanation });
  $("layers").hidden = !result.diagnosis;
  $("layers").replaceChildren(html("legend", {}, "Maps"), ...layers.map(toggle));
  showVolume(result);
  fit();
}

function toggle(layer) {
  const change = async ({ target }) => {
    layer.on = target.checked;
    layer.map ??= await explain();
    if (!layers.includes(layer)) return; // another image was chosen meanwhile
    if (!layer.map) target.checked = layer.on = false;
    if (layer.on && layer.map.frame) $("frame").value = layer.map.frame;
    draw();
  };
  const box = html("input", { type: "checkbox", change });
  box.checked = Boolean(layer.on);
  const swatch = svg("svg", { viewBox: "0 0 1 1" }, svg("rect", { width: 1, height: 1, fill: layer.colour }));
  return html("label", {}, box, swatch, layer.display, layer.map?.frame && ` (B-scan ${layer.map.frame})`);
}

function showVolume({ frames, deciding_frames: deciding }) {
  $("volume").hidden = !frames;
  if (!frames) return;
  $("frame").max = frames.length;
  $("frame").value = layers.find((layer) => layer.on)?.map.frame ?? deciding?.[0] ?? 1;
  $("marks").replaceChildren(...frames.map((frame) => html("span", { class: urgency(frame).tone })));
  const flagged = frames.filter((frame) => frame.referral.required).map((frame) => frame.frame);
  $("suspicious").textContent = `Suspicious or unread B-scans: ${flagged.join(", ") || "none"}.`;
}

function draw() {
  const { result, original } = entry;
  const { width, height } = result.source;
  const frame = result.frames?.[$("frame").value - 1];
  const shown = layers.filter(({ on, map }) => on && map && (!frame || map.frame === frame.frame));
  const href = original ?? `data:image/jpeg;base64,${(frame ?? result).preview}`;
  stage.replaceChildren(
    svg("image", { href, width, height, preserveAspectRatio: "none" }),
    svg("g", { opacity: $("fade").value }, ...shown.flatMap(tinted)),
    ...shown.filter(({ map }) => map.peak && $("fade").value > 0).map(peakLabel),
  );
  if (frame) {
    const { diagnosis } = frame;
    const answer = diagnosis ? `${diagnosis.display}, ${percent(diagnosis.probability)}` : frame.status;
    $("frame-label").textContent = `B-scan ${frame.frame} of ${result.frames.length}: ${answer}`;
  }
}

function tinted({ map, colour }, index) {
  const [x, y, right, bottom] = map.box;
  const [red, green, blue] = colour.match(/\w\w/g).map((hex) => parseInt(hex, 16) / 255);
  const values = `0 0 0 0 ${red} 0 0 0 0 ${green} 0 0 0 0 ${blue} 1 0 0 0 0`; // grey becomes opacity
  return [
    svg("filter", { id: `tint${index}`, "color-interpolation-filters": "sRGB" }, svg("feColorMatrix", { values })),
    svg("image", {
      href: `data:image/png;base64,${map.png}`, filter: `url(#tint${index})`,
      x, y, width: right - x, height: bottom - y, preserveAspectRatio: "none",
    }),
  ];
}

function peakLabel({ map, display, colour }, index) {
  const [x, y] = map.peak;
  const { width } = entry.result.source;
  const unit = width / view.zoom / 42;
  const margin = Math.min(0.3 * unit * display.length, width / 2);
  const labelY = y + (index % 2 ? -1 : 1) * (2.4 + 1.2 * Math.floor(index / 2)) * unit;
  return svg(
    "g", { "stroke-width": unit / 7, "font-size": unit },
    svg("circle", { cx: x, cy: y, r: unit, fill: "none", stroke: colour }),
    svg("text", { x: clamp(x, margin, width - margin), y: labelY }, display),
  );
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function move(dx, dy, factor = 1) {
  const { width, height } = entry.result.source;
  const zoom = clamp(view.zoom * factor, 1, 16);
  const [w, h] = [width / zoom, height / zoom];
  view = { zoom, x: clamp(view.x + dx, w / 2, width - w / 2), y: clamp(view.y + dy, h / 2, height - h / 2) };
  stage.setAttribute("viewBox", `${view.x - w / 2} ${view.y - h / 2} ${w} ${h}`);
  stage.style.touchAction = zoom > 1 ? "none" : "";
  if (factor !== 1) draw();
}

function fit() {
  view = { zoom: 1, x: 0, y: 0 };
  move(0, 0, 0);
}

$("zoom-in").onclick = () => move(0, 0, 1.5);
$("zoom-out").onclick = () => move(0, 0, 1 / 1.5);
$("zoom-reset").onclick = fit;
$("fade").oninput = $("frame").oninput = draw;
stage.onpointerdown = (event) => stage.setPointerCapture(event.pointerId);
stage.onpointermove = ({ buttons, movementX, movementY }) => {
  const scale = stage.getScreenCTM().a;
  if (buttons) move(-movementX / scale, -movementY / scale);
};
stage.onwheel = (event) => {
  event.preventDefault();
  move(0, 0, event.deltaY < 0 ? 1.15 : 1 / 1.15);
};
stage.onkeydown = (event) => {
  const step = entry.result.source.width / view.zoom / 10;
  const action = {
    ArrowLeft: [-step, 0], ArrowRight: [step, 0], ArrowUp: [0, -step], ArrowDown: [0, step],
    "+": [0, 0, 1.5], "=": [0, 0, 1.5], "-": [0, 0, 1 / 1.5],
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  move(...action);
};
