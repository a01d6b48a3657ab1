// Formats, elements, canvases and tooltips. Text from a model reaches the page only as text nodes or on a canvas.

const byId = (id) => document.getElementById(id);
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const largest = (values, least = 0) => values.reduce((a, b) => Math.max(a, b), least);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const shortened = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const tailOf = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);
const sumOf = (values, indexes) => indexes.reduce((sum, index) => sum + values[index], 0);

// For whatever has no colour of its own, such as a stage, so that it never looks like one of the limits
const GREYS = ["#5a6884", "#93a1bb", "#39445a", "#7b8c92", "#b0b9c9", "#4d5f66", "#8a8298", "#6f7d99"];
const SCALES = {
  s: [1e-9, 1000, ["n", "u", "m", ""]],
  B: [1, 1024, ["", "Ki", "Mi", "Gi", "Ti", "Pi"]],
  other: [1e-9, 1000, ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]],
};

function quantity(value, unit, digits = 4) {
  if (unit === "%") {
    if (value > 0 && value < 0.001) return "under 0.1%";
    return `${(100 * value).toFixed(value >= 0.095 || value === 0 ? 0 : 1)}%`;
  }
  const [first, base, prefixes] = SCALES[unit] ?? SCALES.other;
  const power = clamp(Math.floor(Math.log((value || 1) / first) / Math.log(base) + 1e-9), 0, prefixes.length - 1);
  return `${Number((value / first / base ** power).toPrecision(digits))} ${prefixes[power]}${unit}`;
}

const isPlain = (event) => !(event.ctrlKey || event.metaKey || event.altKey);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const swatch = (colour) => element("i", { className: "swatch", style: `background: ${colour}` });
const legendOf = (entries) => entries.map(([name, colour]) => element("span", {}, swatch(colour), name));

/** Clears a canvas to its width on the page and this height, and gives its context in CSS pixels. */
function blank(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(context, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
}

function write(context, text, x, y, colour, textAlign = "left") {
  Object.assign(context, { fillStyle: colour, textAlign }).fillText(text, x, y);
}

function stroke(context, points, strokeStyle, lineWidth = 1) {
  Object.assign(context, { strokeStyle, lineWidth }).beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  context.stroke();
}

/** `linesAt(x, y)` gives the lines of the tooltip there, or nothing. */
function explain(canvas, linesAt) {
  const tip = byId("tip");
  canvas.addEventListener("pointermove", (event) => {
    const lines = linesAt(event.offsetX, event.offsetY)?.filter(Boolean);
    tip.hidden = !lines;
    if (!lines) return;
    tip.replaceChildren(...lines.map((line) => element("div", {}, shortened(line, 240))));
    tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${clamp(event.clientY + 16, 0, innerHeight - tip.offsetHeight - 4)}px`;
  });
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
}

/** The last index whose value is at most `value`, or -1. */
function lastAtMost(ascending, value) {
  let [low, high] = [0, ascending.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (ascending[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
