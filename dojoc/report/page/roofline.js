// FLOP/s against FLOPs a byte, on logarithmic axes. Ops that move no such bytes stand in a column at the right.

const ROOF = { left: 84, right: 56, top: 14, bottom: 40, height: 320 };

class Roofline {
  constructor(canvas, model, state, change, { bytes, rate, name }) {
    Object.assign(this, { canvas, model, state, rate, name });
    const { layers, summary, roofline } = model;
    const point = (layer, flops, moved, seconds, span) => ({ layer, seconds, intensity: flops / moved, speed: flops / (span || seconds) });
    this.points = layers.flops
      .map((flops, layer) => point(layer, flops, layers[bytes][layer], layers.seconds[layer], layers.span[layer]))
      .filter(({ speed }) => speed > 0 && speed < Infinity)
      .sort((a, b) => b.seconds - a.seconds);
    // The step is drawn at its share of the peak, since the roofs may be those of a part of the machine.
    const scaled = (summary.step_seconds * summary.peak_flops) / roofline.peak_flops;
    this.whole = summary.flops ? [point(null, summary.flops, summary[bytes], scaled)] : [];
    explain(canvas, (x, y) => this.linesOf(this.nearest(x, y)));
    canvas.onclick = (event) => change({ layer: this.nearest(event.offsetX, event.offsetY)?.layer ?? null });
  }

  nearest(x, y) {
    const distance = (point) => Math.hypot(point.x - x, point.y - y);
    const close = [...this.whole, ...this.points].filter((point) => distance(point) < 12);
    return close.reduce((best, point) => (distance(point) < distance(best) ? point : best), close[0]);
  }

  linesOf(point) {
    if (!point) return null;
    const intensity = point.intensity < Infinity ? `${Number(point.intensity.toPrecision(3))} FLOPs a byte` : `no ${this.name} bytes`;
    const name = point.layer === null ? "the whole step" : this.model.layers.layer[point.layer];
    return [name, `${quantity(point.speed / this.model.roofline.peak_flops, "%")} of peak; ${intensity}`];
  }

  draw() {
    const { model, state, rate } = this;
    const context = blank(this.canvas, ROOF.height);
    const [peak, all, soft] = [model.roofline.peak_flops, [...this.points, ...this.whole], theme("soft")];
    const decades = (values) => [-Math.ceil(largest(values.map((v) => -Math.log10(v)), -Infinity)), Math.ceil(largest(values.map(Math.log10), -Infinity))];
    const [x0, x1] = decades([peak / rate / 8, (2 * peak) / rate, ...all.map((point) => point.intensity).filter(Number.isFinite)]);
    const [y0] = decades([peak / 10, ...all.map((point) => point.speed)]);
    const y1 = Math.log10(1.6 * largest(all.map((point) => point.speed), peak));
    const [right, bottom] = [this.canvas.clientWidth - ROOF.right, ROOF.height - ROOF.bottom];
    const xOf = (value) => (value < Infinity ? ROOF.left + ((Math.log10(value) - x0) / (x1 - x0)) * (right - ROOF.left) : right + 32);
    const yOf = (value) => bottom - ((Math.log10(value) - y0) / (y1 - y0)) * (bottom - ROOF.top);
    for (let power = x0; power <= x1; power++) {
      stroke(context, [[xOf(10 ** power), ROOF.top], [xOf(10 ** power), bottom]], theme("line"));
      write(context, power > 3 || power < -2 ? `1e${power}` : `${Number(`1e${power}`)}`, xOf(10 ** power), bottom + 11, soft, "center");
    }
    for (let power = y0; power <= y1; power++) {
      stroke(context, [[ROOF.left, yOf(10 ** power)], [right + 44, yOf(10 ** power)]], theme("line"));
      write(context, quantity(10 ** power, "FLOP/s"), ROOF.left - 6, yOf(10 ** power), soft, "right");
    }
    write(context, `FLOPs for each ${this.name} byte (the slope is ${quantity(rate, "B/s")})`, (ROOF.left + right) / 2, bottom + 30, theme("ink"), "center");
    write(context, "∞", right + 32, bottom + 11, soft, "center");
    const foot = Math.max(10 ** x0, 10 ** y0 / rate);
    stroke(context, [[xOf(foot), yOf(foot * rate)], [xOf(peak / rate), yOf(peak)], [right + 44, yOf(peak)]], theme("ink"), 1.5);

    const [drawn, longest] = [new Set(), this.points[0]?.seconds];
    const dot = ({ x, y }, radius) => (context.beginPath(), context.arc(x, y, radius, 0, 2 * Math.PI));
    for (const point of all) Object.assign(point, { x: xOf(point.intensity), y: yOf(point.speed) });
    for (const point of this.points) {
      const pixel = Math.round(point.x) * ROOF.height + Math.round(point.y);
      if (drawn.has(pixel)) continue;
      drawn.add(pixel);
      dot(point, Math.max(9 * Math.sqrt(point.seconds / longest), 2.5));
      context.fillStyle = `${model.colourOf(model.layers.limit[point.layer])}b0`;
      context.fill();
    }
    for (const { x, y } of this.whole) write(Object.assign(context, { font: "18px sans-serif" }), "★", x, y, theme("ink"), "center");
    for (const point of this.points.filter(({ layer }) => layer === state.layer)) {
      dot(point, 11);
      Object.assign(context, { strokeStyle: theme("mark"), lineWidth: 2.5 }).stroke();
    }
    const limits = [...new Set(this.points.map(({ layer }) => model.layers.limit[layer]))].sort();
    const whole = this.whole.length ? "★ the whole step" : "No op has a matrix product, so there are no FLOPs to plot.";
    byId("roofline-legend").replaceChildren(...legendOf(limits.map((name) => [name, model.colourOf(name)])), whole);
  }
}
