// Undoes the packing of data.py and bins.py.

const bytesOf = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
const wordsOf = ({ words, codes }) => runningSums(codes).map((code) => words[code]);

function runningSums(differences) {
  let sum = 0;
  return differences.map((difference) => (sum += difference));
}

function timesOf({ tick, gaps, lengths }) {
  const ends = runningSums(gaps.map((gap, at) => gap + lengths[at]));
  return { starts: ends.map((end, at) => (end - lengths[at]) * tick), ends: ends.map((end) => end * tick) };
}

async function readModel() {
  const stream = new Blob([bytesOf(byId("data").textContent)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const model = await new Response(stream).json();
  model.grid.kinds = bytesOf(model.grid.kinds);
  for (const heat of model.scenes.flatMap((scene) => scene.heatMaps)) heat.levels = bytesOf(heat.levels);
  for (const column of model.columns) model.layers[column.key] = column.values ?? wordsOf(column);
  model.layers.firstName = model.layers.layer.map((names, layer) => [...names].slice(0, model.layers.firstLength[layer]).join(""));
  model.hasPhases = new Set(model.layers.phase).size > 1;
  for (const lane of model.lanes) {
    Object.assign(lane, timesOf(lane), { run: wordsOf(lane.run), phase: wordsOf(lane.phase), microbatch: runningSums(lane.microbatch) });
    for (const curve of lane.memory) curve.times = runningSums(curve.times).map((ticks) => ticks * curve.tick);
  }
  for (const track of model.details.flatMap(Object.values)) {
    Object.assign(track, timesOf(track), { layer: runningSums(track.layer), limit: wordsOf(track.limit) });
  }
  const colours = new Map(Object.entries(model.colours));
  let unknown = 0;
  model.colourOf = (name) => colours.get(name) ?? colours.set(name, GREYS[unknown++ % GREYS.length]).get(name);
  model.cellsOf = (placement) => cellsOf(model, placement);
  return model;
}

/** The numbers, row by row, of the grid's cells that a placement covers. */
function cellsOf(model, placement) {
  const stamps = model.placements[placement];
  const cells = [];
  for (let at = 0; at < stamps.length; at += 3) {
    const [[width, packed], x, y] = [model.masks[stamps[at]], stamps[at + 1], stamps[at + 2]];
    const bits = bytesOf(packed);
    for (let bit = 0; bit < 8 * bits.length; bit++) {
      if ((bits[bit >> 3] >> (bit & 7)) & 1) cells.push((y + Math.floor(bit / width)) * model.grid.width + x + (bit % width));
    }
  }
  return cells;
}
