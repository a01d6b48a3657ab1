// The layers: sorted, searched, and exported as they are shown.

class LayerTable {
  constructor(model, state, change) {
    Object.assign(this, { model, state, table: document.querySelector("#layers table") });
    const texts = model.columns.filter((column) => column.unit === "text").map((column) => model.layers[column.key]);
    this.searchable = model.layers.layer.map((_, layer) => texts.map((cells) => cells[layer]).join("\n").toLowerCase());
    this.table.classList.toggle("placeless", !model.layers.where.some(Boolean));
    byId("search").oninput = () => this.filter();
    byId("more").onclick = () => this.showMore();
    byId("export").onclick = () => this.export();
    this.table.tHead.onclick = ({ target }) => {
      const heading = target.closest("th");
      const isDescending = heading.ariaSort ? heading.ariaSort === "ascending" : heading.className === "number";
      this.sort(heading.dataset.key, isDescending);
    };
    const choose = ({ target }) => {
      const layer = Number(target.closest("tr").dataset.layer);
      change({ layer: layer === state.layer ? null : layer });
    };
    this.table.tBodies[0].onclick = choose;
    this.table.tBodies[0].onkeydown = (event) => event.key === "Enter" && choose(event);
    this.sort("seconds", true);
  }

  sort(key, isDescending) {
    const { words } = this.model.columns.find((column) => column.key === key);
    const ranks = words && new Map(words.toSorted(new Intl.Collator("en", { numeric: true }).compare).map((word, at) => [word, at]));
    const values = this.model.layers[key].map((cell) => (isDescending ? -1 : 1) * (ranks ? ranks.get(cell) : cell));
    this.order = values.map((_, layer) => layer).sort((a, b) => values[a] - values[b]);
    for (const heading of this.table.tHead.rows[0].cells) {
      heading.ariaSort = heading.dataset.key !== key ? null : isDescending ? "descending" : "ascending";
    }
    this.filter();
  }

  filter() {
    const sought = byId("search").value.trim().toLowerCase();
    const { layers, lanes } = this.model;
    this.matching = this.order.filter((layer) => this.searchable[layer].includes(sought));
    const total = (key) => this.matching.reduce((sum, layer) => sum + layers[key][layer], 0);
    const share = lanes.length > 1 ? " over all stages" : `, ${quantity(total("share_of_step"), "%")} of the step`;
    const found = sought ? `${this.matching.length.toLocaleString("en")} of ` : "";
    byId("matches").textContent = `${found}${count(this.order.length, "op")}: ${quantity(total("seconds"), "s")}${share}`;
    this.table.tBodies[0].replaceChildren();
    this.showMore();
  }

  showMore() {
    const body = this.table.tBodies[0];
    const next = this.matching.slice(body.rows.length, body.rows.length + Number(this.table.dataset.rows));
    body.append(...next.map((layer) => this.row(layer)));
    byId("more").hidden = body.rows.length === this.matching.length;
  }

  row(layer) {
    const cells = this.model.columns.map(({ key, unit }) => {
      const cell = this.model.layers[key][layer];
      if (unit !== "text") return element("td", { className: "number" }, cell ? quantity(cell, unit) : "–");
      if (key === "layer") return element("td", { className: key, title: cell }, element("div", {}, cell));
      return element("td", { className: key }, key === "limit" ? swatch(this.model.colourOf(cell)) : "", cell);
    });
    const row = element("tr", { tabIndex: 0, className: layer === this.state.layer ? "selected" : "" }, ...cells);
    row.dataset.layer = layer;
    return row;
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
