// The layers: sorted, searched, folded by the model's modules, and exported.

/** A module, with every op whose first name lies within it. So an op that fuses several layers counts once. */
class Module {
  constructor(name, path) {
    Object.assign(this, { name, path, children: new Map(), own: [], all: [] });
  }

  static of(layers, firstNames) {
    const root = new Module("", "");
    for (const layer of layers) {
      let module = root;
      for (const [part] of firstNames[layer].matchAll(/[./]*[^./]+|[./]+$/g)) {
        const name = part.replace(/^[./]+/, "");
        if (!module.children.has(name)) module.children.set(name, new Module(module === root ? name : part, `${module.path}/${name}`));
        module = module.children.get(name);
        module.all.push(layer);
      }
      module.own.push(layer);
    }
    return root;
  }

  /** Past the modules that hold nothing but the next. */
  skipping() {
    if (this.own.length || this.children.size !== 1) return this;
    const last = [...this.children.values()][0].skipping();
    return { ...last, name: this.name + last.name };
  }
}

class LayerTable {
  constructor(model, state, change) {
    const { layers, columns } = model;
    Object.assign(this, { model, state, table: document.querySelector("#layers table"), open: new Set() });
    const texts = columns.filter((column) => column.unit === "text").map((column) => layers[column.key]);
    this.searchable = layers.layer.map((_, layer) => texts.map((cells) => cells[layer]).join("\n").toLowerCase());
    this.table.classList.toggle("placeless", !layers.where.some(Boolean));
    this.table.classList.toggle("phaseless", !model.hasPhases);
    byId("search").oninput = byId("fold").onchange = () => this.filter();
    byId("by-name").onclick = () => this.search(`"${byId("search").value.trim()}"`);
    byId("more").onclick = () => this.showMore();
    byId("export").onclick = () => this.export();
    this.table.tHead.onclick = ({ target }) => {
      const heading = target.closest("th");
      const isDescending = heading.ariaSort ? heading.ariaSort === "ascending" : heading.className === "number";
      this.sort(heading.dataset.key, isDescending);
    };
    const choose = ({ target }) => {
      const row = target.closest("tr");
      if ("path" in row.dataset) return this.toggle(row);
      const layer = Number(row.dataset.layer);
      change({ layer: layer === state.layer ? null : layer });
    };
    this.table.tBodies[0].addEventListener("click", choose);
    this.table.tBodies[0].addEventListener("keydown", (event) => event.key === "Enter" && choose(event));
    this.sort("seconds", true);
  }

  sort(key, isDescending) {
    const { words } = this.model.columns.find((column) => column.key === key);
    const ranks = words && new Map(words.toSorted(new Intl.Collator("en", { numeric: true }).compare).map((word, at) => [word, at]));
    const values = this.model.layers[key].map((cell) => (isDescending ? -1 : 1) * (ranks ? ranks.get(cell) : cell));
    this.order = values.map((_, layer) => layer).sort((a, b) => values[a] - values[b]);
    this.rankOf = (layers) => (ranks ? values[layers[0]] : sumOf(values, layers));
    for (const heading of this.table.tHead.rows[0].cells) {
      heading.ariaSort = heading.dataset.key !== key ? null : isDescending ? "descending" : "ascending";
    }
    this.filter();
  }

  search(text) {
    byId("search").value = text;
    this.filter();
  }

  /** A word that is a kind or a phase tests that column, so `attention` does not find `attention_norm`. */
  testOf(sought) {
    const { kind, phase } = this.model.layers;
    if (/^".+"$/.test(sought)) return (layer) => this.searchable[layer].includes(sought.slice(1, -1));
    let rest = ` ${sought} `;
    const taken = (cells) => {
      const word = [...new Set(cells)].sort((a, b) => b.length - a.length).find((each) => each && rest.includes(` ${each} `));
      if (word) rest = rest.replace(` ${word} `, " ");
      return word ?? "";
    };
    const [soughtKind, soughtPhase, text] = [taken(kind), taken(phase), rest.trim()];
    return (layer) => kind[layer].startsWith(soughtKind) && phase[layer].startsWith(soughtPhase) && this.searchable[layer].includes(text);
  }

  filter() {
    const sought = byId("search").value.trim().toLowerCase();
    const { layers, lanes } = this.model;
    this.matching = this.order.filter(this.testOf(sought));
    const share = lanes.length > 1 ? " over all stages" : `, ${quantity(sumOf(layers.share_of_step, this.matching), "%")} of the step`;
    const found = sought ? `${this.matching.length.toLocaleString("en")} of ` : "";
    byId("matches").textContent = `${found}${count(this.order.length, "op")}: ${quantity(sumOf(layers.seconds, this.matching), "s")}${share}`;
    const kinds = sought ? this.secondsBy("kind", this.matching) : [];
    byId("match-kinds").textContent = kinds.map(([kind, seconds]) => `${kind} ${quantity(seconds, "s")}`).join(" + ");
    const matching = new Set(this.matching);
    const passedOver = this.order.filter((layer) => !matching.has(layer) && this.searchable[layer].includes(sought));
    Object.assign(byId("by-name"), { hidden: !passedOver.length, textContent: `Search as plain text: ${count(passedOver.length, "more op")}` });
    this.list(0);
  }

  /** The largest first. */
  secondsBy(key, members) {
    const [{ layers }, totals] = [this.model, new Map()];
    for (const layer of members) totals.set(layers[key][layer], (totals.get(layers[key][layer]) ?? 0) + layers.seconds[layer]);
    return [...totals].sort((a, b) => b[1] - a[1]);
  }

  list(leastRows) {
    const root = byId("fold").checked && Module.of(this.matching, this.model.layers.firstName);
    this.entries = root ? this.entriesWithin(root, 0) : this.matching.map((layer) => ({ layer, depth: 0 }));
    this.table.tBodies[0].replaceChildren();
    do this.showMore();
    while (this.table.tBodies[0].rows.length < Math.min(leastRows, this.entries.length));
  }

  entriesWithin({ children, own }, depth) {
    const modules = [...children.values()].map((child) => child.skipping());
    const entries = [...own.map((layer) => ({ layer })), ...modules.map((module) => (module.all.length > 1 ? { module } : { layer: module.all[0] }))];
    const ranked = entries.map((entry) => ({ ...entry, depth, rank: this.rankOf(entry.module?.all ?? [entry.layer]) }));
    const inside = ({ module }) => (module && this.open.has(module.path) ? this.entriesWithin(module, depth + 1) : []);
    return ranked.sort((a, b) => a.rank - b.rank).flatMap((entry) => [entry, ...inside(entry)]);
  }

  toggle({ dataset: { path }, sectionRowIndex }) {
    const [{ rows }, holder] = [this.table.tBodies[0], this.table.parentElement];
    const { scrollTop } = holder;
    if (!this.open.delete(path)) this.open.add(path);
    this.list(rows.length);
    holder.scrollTop = scrollTop;
    rows[sectionRowIndex].focus({ preventScroll: true });
  }

  showMore() {
    const body = this.table.tBodies[0];
    const next = this.entries.slice(body.rows.length, body.rows.length + Number(this.table.dataset.rows));
    body.append(...next.map((entry) => (entry.module ? this.moduleRow(entry) : this.opRow(entry))));
    byId("more").hidden = body.rows.length === this.entries.length;
  }

  opRow({ layer, depth }) {
    const row = this.row(depth, (key) => this.model.layers[key][layer]);
    row.classList.toggle("selected", layer === this.state.layer);
    row.dataset.layer = layer;
    return row;
  }

  moduleRow({ module: { name, path, all }, depth }) {
    const row = this.row(depth, (key, unit) => {
      if (unit !== "text") return sumOf(this.model.layers[key], all);
      if (key === "layer" || key === "layout") return key === "layer" ? name.replace(/^[./]+/, "") : count(all.length, "op");
      const words = this.secondsBy(key, all);
      return key === "limit" || words.length === 1 ? words[0][0] : "";
    });
    Object.assign(row, { className: "module", ariaExpanded: this.open.has(path) }).dataset.path = path;
    return row;
  }

  row(depth, cellOf) {
    const cells = this.model.columns.map(({ key, unit }) => {
      const cell = cellOf(key, unit);
      if (unit !== "text") return element("td", { className: "number" }, cell ? quantity(cell, unit) : "–");
      if (key === "layer") return element("td", { className: key, title: cell, style: `--depth: ${depth}` }, element("div", {}, cell));
      return element("td", { className: key }, cell && ["limit", "phase"].includes(key) ? swatch(this.model.colourOf(cell)) : "", cell);
    });
    return element("tr", { tabIndex: 0 }, ...cells);
  }

  export() {
    const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
    const columns = this.model.columns.map(({ key, inert }) => ({ cells: this.model.layers[key], inert: inert && new Map(inert) }));
    const line = (layer) => columns.map(({ cells, inert }) => (inert ? quoted(inert.get(cells[layer]) ?? cells[layer]) : cells[layer]));
    const lines = [this.model.columns.map(({ key }) => quoted(key)), ...this.matching.map(line)];
    const href = URL.createObjectURL(new Blob(lines.map((cells) => `${cells.join(",")}\n`), { type: "text/csv" }));
    element("a", { href, download: "layers.csv" }).click();
  }
}
