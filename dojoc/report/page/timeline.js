// The lanes' runs, one lane's tracks and its memory, on one time axis.

const [LEFT, RIGHT, AXIS_HEIGHT, TRACK_HEIGHT, CURVE_HEIGHT] = [84, 8, 20, 34, 118];
const [PHASE_HEIGHT, BUBBLE] = [12, "pipeline bubble"];

/** One row of pixels. Slices narrower than a pixel add up, so that no time and no gap is lost in drawing. */
class Raster {
  constructor(width) {
    [this.load, this.most, this.colours] = [new Float32Array(width), new Float32Array(width), Array(width)];
  }

  add(from, to, load, colour) {
    for (let x = Math.max(Math.floor(from), 0); x < Math.min(to, this.load.length); x++) {
      const share = (Math.min(to, x + 1) - Math.max(from, x)) * load;
      this.load[x] += share;
      if (share > this.most[x]) [this.most[x], this.colours[x]] = [share, colour];
    }
  }

  draw(context, top, height) {
    this.colours.forEach((colour, x) => {
      const tall = Math.max(Math.min(this.load[x], 1) * height, 1);
      context.fillStyle = colour;
      context.fillRect(LEFT + x, top + height - tall, 1, tall);
    });
  }
}

class Timeline {
  constructor(model, state, change) {
    Object.assign(this, { model, state, tracks: byId("tracks"), curves: byId("curves") });
    this.step = model.summary.step_seconds || 1e-9;
    [this.from, this.to] = [0, this.step];
    this.trackNames = [...new Set(model.details.flatMap(Object.keys))];
    this.laneHeight = clamp(Math.floor(360 / model.lanes.length), 3, 24);
    this.tracksTop = AXIS_HEIGHT + model.lanes.length * this.laneHeight + (model.lanes.length > 1 ? 30 : 8) + (model.hasPhases ? PHASE_HEIGHT + 6 : 0);
    const span = () => this.to - this.from;
    byId("zoom-all").onclick = () => this.zoom(0, this.step);
    byId("zoom-in").onclick = () => this.zoom(this.from + span() / 3, this.to - span() / 3);
    byId("zoom-out").onclick = () => this.zoom(this.from - span(), this.to + span());
    byId("earlier").onclick = () => this.zoom(this.from - span() / 2, this.to - span() / 2);
    byId("later").onclick = () => this.zoom(this.from + span() / 2, this.to + span() / 2);
    const buttons = { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", 0: "zoom-all", ArrowLeft: "earlier", ArrowRight: "later" };
    this.tracks.addEventListener("keydown", (event) => isPlain(event) && byId(buttons[event.key])?.click());
    explain(this.tracks, (x, y) => this.pointedAt(x, y)?.lines);
    explain(this.curves, (x, y) => this.memoryAt(x, y));
    this.zoomByDragging(this.curves, () => {});
    this.zoomByDragging(this.tracks, (x, y) => change(this.pointedAt(x, y)?.choice ?? {}));
  }

  zoomByDragging(canvas, click) {
    let start = null;
    canvas.onpointerdown = (event) => {
      start = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = ({ offsetX }) => {
      if (start === null) return;
      const [low, high] = [Math.min(start, offsetX), Math.max(start, offsetX)];
      canvas.style.background = `linear-gradient(90deg, #0000 ${low}px, #8884 0 ${high}px, #0000 0)`;
    };
    canvas.onpointerup = ({ offsetX, offsetY }) => {
      if (start !== null && Math.abs(offsetX - start) < 4) click(offsetX, offsetY);
      else if (start !== null) this.zoom(...[start, offsetX].map((x) => this.timeAt(x)).sort((a, b) => a - b));
    };
    canvas.onlostpointercapture = () => ([start, canvas.style.background] = [null, ""]);
    canvas.ondblclick = () => this.zoom(0, this.step);
  }

  zoom(from, to) {
    const span = clamp(to - from, this.step * 1e-8, this.step);
    this.from = clamp(from, 0, this.step - span);
    this.to = this.from + span;
    this.draw();
  }

  /** When an op starts, in each run that has it. */
  startsOf(layer) {
    const { layers, lanes } = this.model;
    const { starts, detail } = lanes[layers.lane[layer]];
    return starts.filter((_, run) => detail[run] === layers.detail[layer]).map((start) => start + layers.start[layer]);
  }

  zoomTo(layer) {
    const [[start = 0], length] = [this.startsOf(layer), this.model.layers.length[layer] || this.step / 1000];
    this.zoom(start - length, start + 2 * length);
  }

  timeAt = (x) => this.from + ((x - LEFT) / this.width) * (this.to - this.from);
  pixelOf = (time) => ((time - this.from) / (this.to - this.from)) * this.width;

  /** Calls `visit` with each index of `times` that, moved by `offset`, is in view, and with its two ends in pixels. */
  visible({ starts, ends }, offset, visit) {
    for (let at = lastAtMost(ends, this.from - offset) + 1; at < starts.length && starts[at] + offset < this.to; at++) {
      visit(at, this.pixelOf(starts[at] + offset), this.pixelOf(ends[at] + offset));
    }
  }

  draw() {
    const { model, state } = this;
    this.width = Math.max(this.tracks.clientWidth - LEFT - RIGHT, 1);
    const height = this.tracksTop + this.trackNames.length * (TRACK_HEIGHT + 6);
    const context = blank(this.tracks, height);
    this.shown = new Set(model.lanes.length > 1 ? [BUBBLE] : []);
    this.drawAxis(context, height);
    model.lanes.forEach((lane, at) => this.drawRuns(context, lane, at));
    const lane = model.lanes[state.lane];
    const under = AXIS_HEIGHT + model.lanes.length * this.laneHeight + 19;
    if (model.lanes.length > 1) write(context, `Within ${this.titleOf(state.lane)}. Select another above.`, LEFT, under, theme("ink"));
    if (model.hasPhases) this.drawPhases(context, lane, this.tracksTop - PHASE_HEIGHT - 6);
    this.trackNames.forEach((name, at) => this.drawTrack(context, lane, name, this.tracksTop + at * (TRACK_HEIGHT + 6)));
    if (state.layer !== null && model.layers.lane[state.layer] === state.lane) this.drawSelected(context, height);
    byId("timeline-legend").replaceChildren(...legendOf([...this.shown].sort().map((name) => [name, model.colourOf(name)])));
    const below = blank(this.curves, AXIS_HEIGHT + lane.memory.length * CURVE_HEIGHT);
    this.drawAxis(below, AXIS_HEIGHT + lane.memory.length * CURVE_HEIGHT);
    lane.memory.forEach((curve, at) => this.drawCurve(below, lane, curve, AXIS_HEIGHT + at * CURVE_HEIGHT));
  }

  titleOf = (lane) => this.model.lanes[lane].name + (this.model.lanes.length > 1 && lane === this.model.slowestLane ? ", the slowest" : "");

  /** A frame from its start to its end, under a pointer that shows however short the op is. */
  drawSelected(context, bottom) {
    const [length, top, mark] = [this.model.layers.length[this.state.layer], this.tracksTop - 2, theme("mark")];
    for (const start of this.startsOf(this.state.layer).filter((start) => start <= this.to && start + length >= this.from)) {
      const [from, to] = [start, start + length].map((time) => LEFT + Math.round(clamp(this.pixelOf(time), 0, this.width)));
      stroke(context, [[from, top], [from, bottom - 1], [to, bottom - 1], [to, top], [from, top]], mark, 2);
      stroke(context, [[from - 6, top - 8], [from, top], [from + 6, top - 8]], mark, 2);
      Object.assign(context, { fillStyle: mark }).fill();
    }
  }

  drawPhases(context, lane, top) {
    const [{ details, layers, colourOf }, raster] = [this.model, new Raster(this.width)];
    this.visible(lane, 0, (run) => {
      const track = details[lane.detail[run]]?.[this.trackNames[0]];
      if (!track) return;
      this.visible(track, lane.starts[run], (at, from, to) => {
        this.shown.add(layers.phase[track.layer[at]]);
        raster.add(from, to, 1, colourOf(layers.phase[track.layer[at]]));
      });
    });
    raster.draw(context, top, PHASE_HEIGHT);
    write(context, "phase", LEFT - 8, top + PHASE_HEIGHT / 2, theme("soft"), "right");
  }

  drawAxis(context, height) {
    const rough = ((this.to - this.from) * 110) / this.width;
    const decade = 10 ** Math.floor(Math.log10(rough));
    const interval = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
    for (let tick = Math.ceil(this.from / interval); tick * interval <= this.to; tick++) {
      const x = LEFT + Math.round(this.pixelOf(tick * interval)) + 0.5;
      stroke(context, [[x, 2], [x, height]], theme("line"));
      if (x < LEFT + this.width - 44) write(context, quantity(tick * interval, "s", 10), x + 4, 8, theme("soft"));
    }
  }

  drawRuns(context, lane, number) {
    const [top, height] = [AXIS_HEIGHT + number * this.laneHeight, this.laneHeight - (this.laneHeight > 8 ? 3 : 1)];
    const [raster, wide] = [new Raster(this.width), []];
    this.visible(lane, 0, (at, from, to) => {
      const thing = Object.hasOwn(this.model.colours, lane.run[at]) ? lane.run[at] : this.model.hasPhases && lane.phase[at];
      if (thing) this.shown.add(thing);
      raster.add(from, to, 1, thing ? this.model.colourOf(thing) : GREYS[0]);
      if (to - from > 5) wide.push([at, Math.max(from, 0), Math.min(to, this.width)]);
    });
    context.fillStyle = this.model.colourOf(BUBBLE);
    context.fillRect(LEFT, top, this.width, height);
    raster.draw(context, top, height);
    for (const [at, from, to] of wide) {
      context.clearRect(LEFT + Math.round(from), top, 1, height);
      const microbatch = lane.microbatch[at] < 0 ? "" : `${lane.microbatch[at]}`;
      const labels = [lane.run[at], lane.run[at].split(": ").at(-1), this.model.hasPhases ? lane.phase[at] : "", ""].map((name) => [name, microbatch].filter(Boolean).join(" · "));
      const label = labels.find((text) => text && context.measureText(text).width + 4 < to - from);
      if (label && height > 11) write(context, label, LEFT + (from + to) / 2, top + height / 2 + 1, "#fff", "center");
    }
    const isChosen = number === this.state.lane;
    if (number % Math.ceil(12 / this.laneHeight) === 0) write(context, lane.name, LEFT - 8, top + height / 2, theme("soft"), "right");
    if (isChosen && this.model.lanes.length > 1) stroke(context, [[LEFT - 3, top], [LEFT - 3, top + height]], theme("mark"), 3);
  }

  drawTrack(context, lane, name, top) {
    const { model, state } = this;
    const [raster, marks, wide, mark] = [new Raster(this.width), new Raster(this.width), [], theme("mark")];
    this.visible(lane, 0, (run) => {
      const track = model.details[lane.detail[run]]?.[name];
      if (!track) return;
      this.visible(track, lane.starts[run], (at, from, to) => {
        this.shown.add(track.limit[at]);
        raster.add(from, to, track.load[at], model.colourOf(track.limit[at]));
        if (track.layer[at] === state.layer) marks.add(from, Math.max(to, from + 2), 1, mark);
        if (name === this.trackNames[0] && track.load[at] > 0.7 && to - from > 5) wide.push([track.layer[at], Math.max(from, 0), Math.min(to, this.width)]);
      });
    });
    context.fillStyle = `${theme("idle")}70`;
    context.fillRect(LEFT, top, this.width, TRACK_HEIGHT);
    raster.draw(context, top, TRACK_HEIGHT);
    marks.draw(context, top + TRACK_HEIGHT + 1, 3);
    for (const [layer, from, to] of wide) {
      context.clearRect(LEFT + Math.round(from), top, 1, TRACK_HEIGHT);
      const room = Math.floor((to - from - 6) / 6.6);
      if (room > 4 && layer >= 0) write(context, tailOf(model.layers.firstName[layer], room), LEFT + from + 4, top + TRACK_HEIGHT / 2, "#fff");
    }
    write(context, name, LEFT - 8, top + TRACK_HEIGHT / 2, theme("soft"), "right");
  }

  drawCurve(context, lane, { name, capacity, times, used, lasting }, top) {
    const peak = largest(used);
    const [ceiling, bottom, height] = [peak > capacity / 4 ? capacity : 2 * peak || 1, top + CURVE_HEIGHT - 8, CURVE_HEIGHT - 30];
    context.fillStyle = `${this.model.colourOf(/DRAM|DDR|HBM/.test(name) ? "DRAM" : "SRAM")}90`;
    for (let x = 0; x < this.width; x++) {
      const [first, last] = [x, x + 1].map((edge) => Math.max(lastAtMost(times, this.timeAt(LEFT + edge)), 0));
      const tall = (largest(used.slice(first, last + 1)) / ceiling) * height;
      context.fillRect(LEFT + x, bottom - tall, 1, tall);
    }
    context.fillRect(LEFT, bottom, this.width, (-lasting / ceiling) * height);
    stroke(context, [[LEFT, bottom - height], [LEFT + this.width, bottom - height]], theme(ceiling === capacity ? "soft" : "line"));
    const owner = this.model.lanes.length > 1 ? `, ${lane.name}` : "";
    const held = lasting ? `, with ${quantity(lasting, "B")} held throughout` : "";
    write(context, `${name}${owner}: at most ${quantity(peak, "B")} of ${quantity(capacity, "B")}${held}`, LEFT + 4, top + 11, theme("ink"));
    write(context, quantity(ceiling, "B"), LEFT - 8, bottom - height, theme("soft"), "right");
    write(context, "0", LEFT - 8, bottom, theme("soft"), "right");
  }

  /** The tooltip's `lines`, and the `choice` that a click makes. */
  pointedAt(x, y) {
    const { lanes, details, layers } = this.model;
    const [time, row] = [this.timeAt(x), Math.floor((y - AXIS_HEIGHT) / this.laneHeight)];
    const lane = lanes[row] ?? lanes[this.state.lane];
    if (time < this.from || time > this.to || row < 0) return null;
    const run = lastAtMost(lane.starts, time);
    const isRunning = time < lane.ends[run];
    if (lanes[row]) {
      const [start, end] = isRunning ? [lane.starts[run], lane.ends[run]] : [lane.ends[run] ?? 0, lane.starts[run + 1] ?? this.step];
      const microbatch = isRunning && lane.microbatch[run] >= 0 && `micro-batch ${lane.microbatch[run]}`;
      const whole = lanes.length > 1 && `In all, it is busy for ${quantity(lane.busy, "s")} and has a bubble of ${quantity(Math.max(this.step - lane.busy, 0), "s")}`;
      const lines = [`${this.titleOf(row)}: ${isRunning ? lane.run[run] : BUBBLE}`, microbatch, `${quantity(end - start, "s")} from ${quantity(start, "s")}`, whole];
      return { lines, choice: { lane: row } };
    }
    const name = this.trackNames[Math.max(Math.floor((y - this.tracksTop) / (TRACK_HEIGHT + 6)), 0)];
    const track = isRunning && details[lane.detail[run]]?.[name];
    const at = track ? lastAtMost(track.starts, time - lane.starts[run]) : -1;
    if (at < 0 || time - lane.starts[run] > track.ends[at]) return null;
    const layer = track.layer[at];
    const lines = [
      layer < 0 ? track.limit[at] : layers.layer[layer],
      layer >= 0 && [layers.phase[layer], layers.kind[layer]].filter(Boolean).join(", "),
      track.parts[at] > 1 && `the largest of ${track.parts[at]} that are drawn as one`,
      `${quantity(track.ends[at] - track.starts[at], "s", 3)}, limited by ${track.limit[at]}`,
      track.load[at] < 1 && `${quantity(track.load[at], "%")} load`,
    ];
    return { lines, choice: layer < 0 ? {} : { layer } };
  }

  memoryAt(x, y) {
    const [curve, time] = [this.model.lanes[this.state.lane].memory[Math.floor((y - AXIS_HEIGHT) / CURVE_HEIGHT)], this.timeAt(x)];
    if (!curve || time < this.from || time > this.to) return null;
    return [curve.name, `${quantity(curve.used[lastAtMost(curve.times, time)] ?? 0, "B")} at ${quantity(time, "s")}`];
  }
}
