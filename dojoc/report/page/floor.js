// The machine's grid: the placement, the heat maps and the selected layer's cores.

const [CORE, PCU, PMU, DEAD] = [0, 1, 2, 3];
const HEAT_STOPS = [[251, 243, 219], [248, 196, 110], [234, 122, 62], [186, 52, 84], [84, 22, 96]];
const HEAT_LEVELS = 254;
// A map's scale ends at one of these, so that a nearly idle resource does not look hot.
const ceilingOf = (heat) => [0.25, 0.5, 1].find((share) => heat.top <= share) ?? heat.top;
const HEAT = Array.from({ length: HEAT_LEVELS + 1 }, (_, level) => {
  const at = (level / HEAT_LEVELS) * (HEAT_STOPS.length - 1);
  const [from, to] = [HEAT_STOPS[Math.floor(at)], HEAT_STOPS[Math.ceil(at)]];
  return `rgb(${from.map((part, channel) => Math.round(part + (to[channel] - part) * (at % 1)))})`;
});

/** A grid on a canvas. One that is much taller than it is wide is folded into strips, from left to right. */
class Floor {
  constructor(canvas, model, mostHeight) {
    Object.assign(this, { canvas, model, grid: model.grid, mostHeight });
  }

  layOut() {
    const { width, height, cell, blocks, devices } = this.grid;
    const room = this.canvas.clientWidth;
    const foldable = blocks.map((block) => block.rows / cell[1]).filter((rows) => rows % 1 === 0 && rows < height);
    const unit = foldable.at(-1) ?? 1;
    this.rim = devices.length ? clamp(room / 60, 4, devices.length > 20 ? 5 : 12) : 2;
    this.scale = 0;
    const mostStrips = height * cell[1] > 2.5 * width * cell[0] ? 16 : 1;
    for (let strips = 1; strips <= mostStrips; strips++) {
      const rows = Math.ceil(height / strips / unit) * unit;
      const across = (room / Math.ceil(height / rows) - 2 * this.rim - 4) / (width * cell[0]);
      const scale = Math.min(across, this.mostHeight / (rows * cell[1]), 56);
      if (scale > this.scale * 1.15) Object.assign(this, { scale, rows, strips: Math.ceil(height / rows) });
    }
    [this.cellWidth, this.cellHeight] = cell.map((nodes) => nodes * this.scale);
    this.pitch = width * this.cellWidth + 2 * this.rim + 4;
    this.left = (room - this.strips * this.pitch) / 2 + this.rim + 2;
  }

  /** Where a cell's corner lies on the canvas. */
  corner(x, y) {
    return [this.left + Math.floor(y / this.rows) * this.pitch + x * this.cellWidth, 1 + (y % this.rows) * this.cellHeight];
  }

  cellAt(px, py) {
    const strip = Math.floor((px - this.left + this.rim) / this.pitch);
    const x = Math.floor((px - this.left - strip * this.pitch) / this.cellWidth);
    const row = Math.floor((py - 1) / this.cellHeight);
    const y = strip * this.rows + row;
    return strip >= 0 && row >= 0 && row < this.rows && y < this.grid.height ? { x, y } : null;
  }

  /** `linesOf(cell)` adds to the tooltip of that cell. */
  explain(linesOf) {
    const { width, cell, kinds, kindNames, devices } = this.grid;
    explain(this.canvas, (px, py) => {
      const at = this.cellAt(px, py);
      if (!at) return null;
      if (at.x < 0 || at.x >= width) {
        const row = at.y * cell[1];
        const device = devices.find((d) => d.is_east === at.x > 0 && d.first_row <= row && row < d.first_row + d.rows);
        return device && [device.name];
      }
      const range = (first, nodes) => (nodes > 1 ? `${first * nodes}-${(first + 1) * nodes - 1}` : first);
      const number = at.y * width + at.x;
      return [`${kindNames[kinds[number]]} (${range(at.x, cell[0])}, ${range(at.y, cell[1])})`, ...linesOf(number)];
    });
  }

  /** `colourOf(cell)` gives nothing for a cell that is idle. */
  draw(colourOf) {
    this.layOut();
    const context = blank(this.canvas, Math.min(this.rows, this.grid.height) * this.cellHeight + 2);
    const { width, kinds } = this.grid;
    const [idle, soft, card] = [theme("idle"), theme("soft"), theme("card")];
    const gap = this.cellWidth >= 12 ? 1 : this.cellWidth >= 5 ? 0.5 : 0;
    const ratio = devicePixelRatio;
    const snapped = (position) => Math.round(position * ratio) / ratio;
    const dead = gap ? card : soft;
    const fillOf = (number) => colourOf(number) ?? (kinds[number] === DEAD ? dead : idle);
    for (let number = 0, cells; number < kinds.length; number += cells) {
      const fill = (context.fillStyle = fillOf(number));
      // Cells too small to have gaps between them are drawn a stretch at a time.
      for (cells = 1; !gap && (number + cells) % width && fillOf(number + cells) === fill; ) cells++;
      const [left, top] = this.corner(number % width, Math.floor(number / width));
      const [x, y] = [snapped(left + gap), snapped(top + gap)];
      const [w, h] = [snapped(left + cells * this.cellWidth - gap) - x, snapped(top + this.cellHeight - gap) - y];
      if (gap && kinds[number] !== CORE) drawNode(context, kinds[number], x, y, w, h, soft);
      else context.fillRect(x, y, w, h);
    }
    this.drawBorders(context);
    return context;
  }

  drawBorders(context) {
    const { width, height, cell, blocks, devices } = this.grid;
    context.strokeStyle = theme("soft");
    blocks.forEach(({ columns, rows }, tier) => {
      const [across, down] = [columns / cell[0], rows / cell[1]];
      if (across * this.cellWidth < 9) return;
      context.lineWidth = across * this.cellWidth < 40 ? 0.25 : 0.6 + 0.6 * tier;
      for (let y = 0; y < height; y += down) {
        for (let x = 0; x < width; x += across) {
          const tall = Math.min(down, height - y, this.rows - (y % this.rows));
          context.strokeRect(...this.corner(x, y), Math.min(across, width - x) * this.cellWidth, tall * this.cellHeight);
        }
      }
    });
    context.fillStyle = this.model.colourOf("DRAM");
    for (const { is_east, first_row, rows } of devices) {
      const [x, y] = this.corner(is_east ? width : 0, first_row / cell[1]);
      const margin = Math.min(rows * this.scale * 0.1, 3);
      context.fillRect(is_east ? x + 2 : x - this.rim, y + margin, this.rim - 2, rows * this.scale - 2 * margin);
    }
  }
}

/** Kinds differ in shape, since colour says something else. */
function drawNode(context, kind, x, y, w, h, ink) {
  context.beginPath();
  if (kind === PMU) context.roundRect(x, y, w, h, w / 2);
  else context.rect(x, y, w, h);
  context.fill();
  if (kind !== DEAD) return;
  for (const [from, to] of [[0.2, 0.8], [0.8, 0.2]]) {
    stroke(context, [[x + from * w, y + 0.2 * h], [x + to * w, y + 0.8 * h]], ink, w > 12 ? 1.5 : 1);
  }
}

class Placement {
  constructor(model, state) {
    Object.assign(this, { model, state });
    this.floor = new Floor(byId("floor"), model, 460);
    this.small = new Floor(byId("selection-floor"), model, 84);
    this.floor.explain((cell) => [this.regions[cell]?.name, this.selected.has(cell) && "runs the selected op"]);
  }

  draw() {
    const { model, state } = this;
    const scene = model.scenes[state.scene];
    const order = [...new Set(scene.regions.map((region) => region.group))];
    const colourOf = (region) =>
      (region.colour ??= Object.hasOwn(model.colours, region.group) ? model.colours[region.group] : GREYS[order.indexOf(region.group) % GREYS.length]);
    this.regions = Array(model.grid.kinds.length);
    const cells = scene.regions.map((region) => model.cellsOf(region.placement));
    scene.regions.forEach((region, at) => cells[at].forEach((cell) => (this.regions[cell] = region)));
    this.selected = new Set(state.layer === null ? [] : model.cellsOf(model.layers.placement[state.layer]));
    const [mark, fading] = [theme("mark"), state.layer === null ? "" : "44"];
    const colourAt = (cell) => (this.selected.has(cell) ? mark : this.regions[cell] && colourOf(this.regions[cell]) + fading);
    const context = this.floor.draw(colourAt);
    if (state.layer !== null) this.small.draw(colourAt);
    this.drawOutlines(context);
    this.drawRoutes(context, scene.routes);
    if (scene.regions.length > 1 && scene.regions.length <= 40) scene.regions.forEach((region, at) => this.drawLabel(context, region.name, cells[at]));
    const groups = [...new Map(scene.regions.map((region) => [region.group, colourOf(region)]))];
    byId("floor-legend").replaceChildren(...legendOf(groups.length > GREYS.length ? [] : groups), ...this.key(groups.map(([name]) => name)));
  }

  /** Between neighbouring regions, which may have one colour. */
  drawOutlines(context) {
    const { floor, regions } = this;
    const [{ width }, ink] = [floor.grid, theme("ink")];
    if (floor.cellWidth < 5) return;
    regions.forEach((region, cell) => {
      const [x, y] = floor.corner(cell % width, Math.floor(cell / width));
      const differs = (other) => (regions[other] ?? region) !== region;
      if (cell % width && differs(cell - 1)) stroke(context, [[x, y], [x, y + floor.cellHeight]], ink, 1.5);
      if (differs(cell - width)) stroke(context, [[x, y], [x + floor.cellWidth, y]], ink, 1.5);
    });
  }

  drawRoutes(context, routes) {
    const { floor, state } = this;
    const centre = (node) => floor.corner(...node.map((at, axis) => (at + 0.5) / floor.grid.cell[axis]));
    for (const { nodes } of routes.filter(({ layer }) => layer === state.layer)) {
      stroke(context, nodes.map(centre), theme("mark"), 3);
    }
  }

  /** Only on a region that is nearly a rectangle, and large enough. */
  drawLabel(context, name, cells) {
    const corners = cells.map((cell) => this.floor.corner(cell % this.floor.grid.width, Math.floor(cell / this.floor.grid.width)));
    const [right, bottom] = [0, 1].map((axis) => largest(corners.map((corner) => corner[axis])));
    const [left, top] = [0, 1].map((axis) => -largest(corners.map((corner) => -corner[axis]), -Infinity));
    const [width, height] = [right - left + this.floor.cellWidth, bottom - top + this.floor.cellHeight];
    const room = context.measureText(name).width + 8;
    if (width < room || height < 14 || cells.length * this.floor.cellWidth * this.floor.cellHeight < 0.6 * width * height) return;
    context.fillStyle = `${theme("card")}d0`;
    context.fillRect(left + (width - room) / 2, top + height / 2 - 7, room, 14);
    write(context, name, left + width / 2, top + height / 2, theme("ink"), "center");
  }

  key(listed) {
    const { kinds, kindNames, devices, cell, blocks, width, height, note } = this.model.grid;
    const shapes = { [PCU]: "■", [PMU]: "●", [DEAD]: this.floor.cellWidth >= 5 ? "×" : "▪" };
    const drawn = blocks.filter((block) => block.columns < width * cell[0] || block.rows < height * cell[1]);
    const notes = [
      ...[...new Set(kinds)].filter((kind) => shapes[kind]).map((kind) => `${shapes[kind]} ${kindNames[kind]}`),
      drawn.length > 0 && `outlines: ${drawn.map((block) => `${block.name}s`).join(", ")}`,
      cell[0] * cell[1] > 1 && `a cell is ${cell[0]} × ${cell[1]} nodes`,
      this.floor.strips > 1 && `folded into ${this.floor.strips} strips, from left to right`,
      note,
    ];
    const selected = this.state.layer === null ? [] : [["the selected op", theme("mark")]];
    const entries = [...selected, ["unused", theme("idle")], ...(devices.length && !listed.includes("DRAM") ? [["DRAM", this.model.colourOf("DRAM")]] : [])];
    return [...legendOf(entries), ...notes.filter(Boolean).map((note) => element("span", {}, note))];
  }
}

function drawHeatMaps(model, state) {
  const { width, height, kinds, cell } = model.grid;
  const holder = byId("heat-maps");
  holder.style.setProperty("--least", kinds.length > 20_000 || width > 2.5 * height ? "520px" : "230px");
  const maps = model.scenes[state.scene].heatMaps;
  const canvases = maps.map((heat) => element("canvas", { role: "img", ariaLabel: heat.caption }));
  const cards = maps.map((heat, at) => {
    const scale = element("span", { className: "scale", style: `background: linear-gradient(90deg, ${HEAT_STOPS.map((stop) => `rgb(${stop})`)})` });
    const figures = `Up to ${quantity(heat.top, "%")}, mean ${quantity(heat.mean, "%")}`;
    return element(
      "div",
      { className: "card" },
      element("h3", {}, heat.name, element("span", { className: "note" }, figures)),
      canvases[at],
      element("div", { className: "legend" }, "0", scale, quantity(ceilingOf(heat), "%")),
      element("p", { className: "note" }, heat.caption, cell[0] * cell[1] > 1 ? " A cell shows its highest node." : ""),
    );
  });
  holder.replaceChildren(...cards);
  maps.forEach(({ levels, top }, at) => {
    const floor = new Floor(canvases[at], model, 320);
    const colours = HEAT.map((_, level) => (level ? HEAT[Math.round((level * top) / ceilingOf(maps[at]))] : undefined));
    floor.draw((number) => colours[levels[number]]);
    floor.explain((number) => [levels[number] <= HEAT_LEVELS && quantity((levels[number] / HEAT_LEVELS) * top, "%")]);
  });
}
