// The data, and what all parts of the page share. Text from the data is only ever set as text.

const report = JSON.parse(document.getElementById("data").textContent);
const layers = report.layers.map((layer, depth) => ({ ...layer, depth }));
const layerNamed = new Map(layers.map((layer) => [layer.name, layer]));
const histograms = new Map(Object.entries(report.histograms));
const isMeasured = report.ranking.length > 0;
const BROKEN = 1e30;
const totalEffect = layers.reduce((sum, layer) => sum + (layer.effect ?? 0), 0);

const byId = (id) => document.getElementById(id);

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

function figure(value) {
  if (value === null) return "–";
  if (value >= BROKEN) return "broken";
  return value && value < 1e-3 ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}

function percent(value) {
  if (value === null || value >= BROKEN) return figure(value);
  return value === 0 ? "0" : `${(100 * value).toFixed(value < 0.1 ? 2 : 1)}%`;
}

function bytes(count) {
  const [unit, name] = [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"]].find(([least]) => count >= least) ?? [1, "B"];
  return `${(count / unit).toFixed(unit === 1 ? 0 : count < 10 * unit ? 2 : 1)} ${name}`;
}

const effectText = (layer) => (layer.effect !== null && !layer.is_effect_measured ? "~" : "") + figure(layer.effect);

const RAMP = [[255, 247, 230], [254, 217, 142], [250, 152, 66], [217, 72, 15], [140, 24, 20]];
const RAMP_CSS = `linear-gradient(90deg, ${RAMP.map((stop) => `rgb(${stop})`)})`;

// Logarithmic, from the largest value down to the lower quartile, over at least one decade and at most three.
function colourScale(field) {
  const values = layers.map((layer) => layer[field]).filter((value) => value > 0 && value < BROKEN);
  values.sort((a, b) => a - b);
  const high = values.at(-1) ?? 1;
  const low = Math.min(Math.max(values[values.length >> 2] ?? 0, high / 1000), high / 10);
  const level = (layer) => Math.min(Math.max(Math.log(layer[field] / low) / Math.log(high / low), 0), 1);
  function colour(layer) {
    if (!layer?.[field]) return layer && layer.weight !== "float" && !isMeasured ? "#dbe7fb" : "#eef0f4";
    const place = level(layer) * (RAMP.length - 1);
    const index = Math.min(Math.floor(place), RAMP.length - 2);
    return `rgb(${RAMP[index].map((part, i) => Math.round(part + (RAMP[index + 1][i] - part) * (place - index)))})`;
  }
  return { low, high, colour, isDark: (layer) => Boolean(layer?.[field]) && level(layer) > 0.66 };
}

let selected = null;
const selectionListeners = [];

// `from` names the part of the page that was clicked, which must not scroll under the pointer.
function select(layer, from) {
  if (!layer) return;
  selected = layer;
  for (const listener of selectionListeners) listener(layer, from);
}

function reveal(item, box, margin) {
  const top = item.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (top < margin || top > box.clientHeight - 2 * margin - 30) box.scrollTop += top - margin;
}
