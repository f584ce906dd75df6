// One image's panel: its picture, a volume's strip of B-scans, its maps and its findings.

import { html } from "./dom.js";
import { findingTables } from "./findings.js";
import { createStage } from "./stage.js";
import { findingsOf, percent } from "./verdict.js";

// From green to violet, so never a lesion's own red or yellow. Magenta is the explanation's.
const colourOf = (n) => `hsl(${100 + ((85 + 111 * n) % 180)} 100% ${[50, 62, 85][n % 3]}%)`;

function strip(result, choose) {
  const { frames } = result;
  const deciding = result.deciding_frames ?? [];
  const caption = html("p", { class: "frame-label" });
  const slider = html("input", {
    class: "screen", type: "range", min: 1, max: frames.length, "aria-label": "B-scan", input: () => choose(+slider.value),
  });
  const marks = frames.map(({ frame, referral }) => html("button", {
    class: `${referral.action} ${deciding.includes(frame) ? "deciding" : ""}`,
    title: `B-scan ${frame}: ${referral.title}`, tabindex: -1, click: () => choose(frame),
  }));
  const point = (number) => {
    slider.value = number;
    marks.forEach((mark, place) => mark.setAttribute("aria-current", place + 1 === number));
    caption.textContent = `B-scan ${number} of ${frames.length}: ${frames[number - 1].referral.sentence}`;
  };
  const legend = deciding.length > 0 && html("p", { class: "quiet" }, "The tallest marks are the B-scans that decide.");
  return { point, element: html("div", {}, html("div", { class: "marks" }, ...marks), slider, caption, legend) };
}

/** `explain()` fetches the Deep Taylor map, or gives nothing if that fails. */
export function imagePanel(result, original, explain) {
  const { frames, deciding_finding: deciding, deciding_frames: decidingFrames, model, source } = result;
  const findings = findingsOf(result);
  const { stage, tools, show } = createStage(source);
  const volume = frames && strip(result, (chosen) => draw((number = chosen)));
  const layers = []; // those that are switched on
  let number = decidingFrames?.[0] ?? 1;

  function draw() {
    const preview = (frames?.[number - 1] ?? result).preview;
    const shown = layers.filter(({ map }) => !frames || map.frame === number);
    show(original ?? `data:image/jpeg;base64,${preview}`, shown.sort((a, b) => a.top - b.top));
    volume?.point(number);
  }

  function mapSwitch(layer, load) {
    const [swatch, words] = [html("span", { class: "swatch" }), html("span", {}, layer.display)];
    const turn = (on) => {
      box.checked = on;
      if (layers.includes(layer)) layers.splice(layers.indexOf(layer), 1);
      for (layer.slot = 0; layers.some(({ slot }) => slot === layer.slot); ) layer.slot++;
      layer.colour = layer.top ? "#ff00ff" : colourOf(layer.slot);
      swatch.style.background = on ? layer.colour : "";
      if (on) layers.push(layer);
      if (on && layer.map.frame) number = layer.map.frame;
      draw();
    };
    const change = async () => {
      if (!layer.map) await load(words);
      turn(box.checked && Boolean(layer.map));
    };
    const box = html("input", { type: "checkbox", change });
    if (layer.on) turn(true);
    return html("label", { class: "switch" }, box, swatch, words);
  }

  const switchFor = (name) => {
    const { map, display } = findings[name];
    const on = name === deciding && (!frames || !decidingFrames?.length || decidingFrames.includes(map?.frame));
    return map && mapSwitch({ map, display, on, top: 0 });
  };
  const taylor = { display: "Explanation: the pixels that raise the likeliest class", top: 1 };
  const explanation = result.diagnosis && mapSwitch(taylor, async (words) => {
    const map = await explain();
    if (!map) return;
    const { display, present, uncertain, probability } = findings[map.label];
    taylor.map = { ...map, peak: null };
    words.textContent = `Explanation: the pixels that raise “${display}”` + (present ? "" : uncertain
      ? `. That is possible (${percent(probability)}): look at the marked places.`
      : `. That was not found (${percent(probability)}), so the map need not mark a lesion.`);
  });
  const tables = findingTables(result, switchFor);
  const pictured = original || result.preview;
  if (pictured) draw();
  return html(
    "div", { class: "image" },
    pictured && html("div", {}, stage, volume?.element, tools),
    html(
      "div", { class: "findings" }, ...tables, explanation,
      ...result.notes.map((note) => html("p", { class: "quiet" }, note)),
      html("p", { class: "quiet" }, [
        model && `Model ${model.name} ${model.version} (${model.sha256.slice(0, 12)})`,
        `file ${source.sha256.slice(0, 12)}, ${source.width}×${source.height}`,
      ].filter(Boolean).join(" · ")),
    ),
  );
}
