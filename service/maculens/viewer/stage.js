// A picture and its maps. The SVG's units are the original's pixels, so each map's box registers it.

import { html, svg } from "./dom.js";

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
let masks = 0;

function tinted({ map, colour }) {
  const [x, y, right, bottom] = map.box;
  const [box, id] = [{ x, y, width: right - x, height: bottom - y }, `mask${masks++}`];
  const image = svg("image", { href: `data:image/png;base64,${map.png}`, ...box, preserveAspectRatio: "none" });
  return [svg("mask", { id }, image), svg("rect", { ...box, fill: colour, mask: `url(#${id})` })];
}

/** `show(href, layers)` draws the layers in their order. The zoom stays as it is. */
export function createStage({ width, height }) {
  const label = "The image with its maps. Plus and minus zoom, and the arrow keys move it.";
  const stage = svg("svg", { class: "stage", tabindex: 0, role: "img", "aria-label": label });
  const picture = svg("image", { width, height, preserveAspectRatio: "none" });
  const fade = html("input", { type: "range", min: 0, max: 1, step: 0.05, value: 0.6, input: draw });
  let view = { zoom: 1, x: 0, y: 0 };
  let layers = [];

  function peakLabel({ map, display, colour }, index) {
    const [x, y] = map.peak;
    const unit = width / view.zoom / 36;
    const margin = Math.min(0.28 * unit * display.length, width / view.zoom / 2);
    const reach = width / view.zoom / 2 - margin;
    const labelY = y + (index % 2 ? -1 : 1) * (2.4 + 1.2 * Math.floor(index / 2)) * unit;
    return svg(
      "g", { "stroke-width": unit / 7, "font-size": unit },
      svg("circle", { cx: x, cy: y, r: unit, fill: "none", stroke: colour }),
      svg("text", { x: clamp(x, view.x - reach, view.x + reach), y: clamp(labelY, unit, height - unit / 2) }, display),
    );
  }

  function draw() {
    stage.replaceChildren(
      picture,
      svg("g", { opacity: fade.value }, ...layers.flatMap(tinted)),
      ...layers.filter(({ map }) => map.peak && fade.value > 0).map(peakLabel),
    );
  }

  function move(dx, dy, factor = 1) {
    const zoom = clamp(view.zoom * factor, 1, 16);
    const [w, h] = [width / zoom, height / zoom];
    view = { zoom, x: clamp(view.x + dx, w / 2, width - w / 2), y: clamp(view.y + dy, h / 2, height - h / 2) };
    stage.setAttribute("viewBox", `${view.x - w / 2} ${view.y - h / 2} ${w} ${h}`);
    stage.style.touchAction = zoom > 1 ? "none" : "";
    if (factor !== 1) draw();
  }

  stage.onpointerdown = (event) => stage.setPointerCapture(event.pointerId);
  stage.onpointermove = ({ buttons, movementX, movementY }) => {
    const scale = stage.getScreenCTM().a;
    if (buttons) move(-movementX / scale, -movementY / scale);
  };
  stage.onwheel = (event) => {
    if (!event.ctrlKey) return; // the wheel alone scrolls the page; a pinch comes with this key
    event.preventDefault();
    move(0, 0, event.deltaY < 0 ? 1.15 : 1 / 1.15);
  };
  stage.onkeydown = (event) => {
    const step = width / view.zoom / 10;
    const action = {
      ArrowLeft: [-step, 0], ArrowRight: [step, 0], ArrowUp: [0, -step], ArrowDown: [0, step],
      "+": [0, 0, 1.5], "=": [0, 0, 1.5], "-": [0, 0, 1 / 1.5],
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(...action);
  };
  move(0, 0);

  const zoomer = (text, name, factor) => html("button", { "aria-label": name, click: () => move(0, 0, factor) }, text);
  const tools = html(
    "div", { class: "tools screen" },
    zoomer("+", "Zoom in", 1.5), zoomer("−", "Zoom out", 1 / 1.5), zoomer("Fit", "Fit", 0),
    html("label", {}, "Map strength", fade),
  );
  const show = (href, shown) => {
    if (picture.getAttribute("href") !== href) picture.setAttribute("href", href);
    layers = shown;
    draw();
  };
  return { stage, tools, show };
}
