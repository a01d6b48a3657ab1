// What is selected, and the views that follow it.

const model = await readModel();
const { layers, lanes, scenes } = model;
const firstScene = layers.scene[layers.seconds.indexOf(largest(layers.seconds))] ?? 0;
const state = { layer: null, scene: firstScene, lane: model.slowestLane };

const placement = new Placement(model, state);
const timeline = new Timeline(model, state, change);
const table = new LayerTable(model, state, change);
const rooflines = [
  new Roofline(byId("roof-dram"), model, state, change, { bytes: "dram_bytes", rate: model.roofline.dram_rate, name: "DRAM" }),
  new Roofline(byId("roof-noc"), model, state, change, { bytes: "noc_bytes", rate: model.roofline.noc_rate, name: "network" }),
];

/** A layer brings its scene and its lane with it. */
function change(choice) {
  const scene = state.scene;
  if (Number.isInteger(choice.layer)) choice = { scene: layers.scene[choice.layer], lane: layers.lane[choice.layer], ...choice };
  Object.assign(state, choice);
  if (state.layer !== null && layers.scene[state.layer] !== state.scene) state.layer = null;
  if (state.scene !== scene) drawHeatMaps(model, state);
  drawSelected();
}

const aboutOp = (layer) => [model.hasPhases && layers.phase[layer], layers.kind[layer], layers.where[layer]].filter(Boolean).join(", ");

function zoomToSelected() {
  timeline.zoomTo(state.layer);
  byId("timeline").scrollIntoView();
  byId("tracks").focus({ preventScroll: true });
}

function drawSelected() {
  const { layer } = state;
  byId("scenes").selectedIndex = state.scene;
  byId("lanes").selectedIndex = state.lane;
  for (const each of document.querySelectorAll("[data-layer]")) each.classList.toggle("selected", each.dataset.layer === `${layer}`);
  byId("selection").hidden = layer === null;
  if (layer !== null) {
    const figure = (key, unit) => quantity(layers[key][layer], unit);
    const starts = timeline.startsOf(layer);
    const lines = [
      layers.layer[layer],
      `${aboutOp(layer)}: ${figure("seconds", "s")}, ${figure("share_of_step", "%")} of the step, limited by ${layers.limit[layer]}`,
      `It starts at ${quantity(starts[0] ?? 0, "s", 6)}${starts.length > 1 ? `, in the first of ${starts.length} runs` : ""}`,
      layers.layout[layer],
      `${figure("flops", "FLOP")}; DRAM ${figure("dram_bytes", "B")}; network ${figure("noc_bytes", "B")}`,
    ];
    byId("selection-text").replaceChildren(...lines.map((line) => element("div", { title: line }, line)));
  }
  for (const view of [placement, timeline, ...rooflines]) view.draw();
}

function drawAll() {
  drawHeatMaps(model, state);
  drawSelected();
}

function slowestButton(layer, _, [slowest]) {
  const style = `width: ${(100 * layers.seconds[layer]) / layers.seconds[slowest]}%; background: ${model.colourOf(layers.limit[layer])}`;
  const button = element(
    "button",
    { className: "bar", title: layers.layer[layer], onclick: () => change({ layer: layer === state.layer ? null : layer }) },
    element("span", {}, layers.firstName[layer], " ", element("small", {}, aboutOp(layer))),
    element("span", { className: "rail" }, element("i", { style })),
    element("span", {}, quantity(layers.seconds[layer], "s", 3)),
  );
  button.dataset.layer = layer;
  return button;
}

for (const [id, key, choices] of [["scenes", "scene", scenes], ["lanes", "lane", lanes]]) {
  const onchange = ({ target }) => change({ [key]: target.selectedIndex });
  Object.assign(byId(id), { hidden: choices.length < 2, onchange }).append(...choices.map(({ name }) => new Option(name)));
}
byId("slowest").append(...table.order.slice(0, 20).map(slowestButton));
byId("deselect").onclick = () => change({ layer: null });
byId("zoom-to").onclick = zoomToSelected;
for (const link of document.querySelectorAll("[data-search]")) link.onclick = () => table.search(link.dataset.search);
for (const link of document.querySelectorAll("[data-lane]")) link.onclick = () => change({ lane: Number(link.dataset.lane), layer: null });
addEventListener("keydown", (event) => {
  if (event.key === "Escape") change({ layer: null });
  else if (event.key === "z" && state.layer !== null && isPlain(event) && !event.target.matches("input[type=search], select")) zoomToSelected();
});
let resizing;
addEventListener("resize", () => (clearTimeout(resizing), (resizing = setTimeout(drawAll, 100))));
matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
drawAll();
document.body.dataset.ready = "true";
