// The table of layers.

const brief = (format) => format.replace(" per group of ", " g").replace(" per ", "/")
  .replace(/^static |(?<=^dyn)amic/, "").replace("/channel", "/ch").replace(" bits)", "b)");
const clippedShare = (layer) => layer.clipped_weights === null && layer.clipped_inputs === null
  ? null
  : Math.max(layer.clipped_weights ?? 0, layer.clipped_inputs ?? 0);

const COLUMNS = [
  { title: "#", hint: "Its place in the model", value: (x) => x.depth, show: (x) => x.depth, rises: true },
  { title: "Layer", value: (x) => x.name, isText: true },
  { title: "Weights", value: (x) => brief(x.weight), isText: true },
  { title: "Inputs", value: (x) => brief(x.inputs), isText: true },
  { title: "Runs on", value: (x) => x.runs_on ?? "–", isText: true },
  { title: "Size", value: (x) => x.nbytes, show: (x) => bytes(x.nbytes) },
  ...(isMeasured ? [
    { title: "Effect", hint: "On the model's output, with only this layer quantized", value: (x) => x.effect, show: effectText },
    { title: "Weight", hint: "Relative error of the weights", value: (x) => x.weight_error },
    { title: "Alone", hint: "Relative error of its output, with all else in float", value: (x) => x.error_alone },
    { title: "Accum.", hint: "Relative error of its output in the quantized model", value: (x) => x.error_accumulated },
    { title: "Clipped", hint: "The share of weights or inputs beyond the grid", value: clippedShare },
    {
      title: "Outliers", hint: "The largest input channel's peak over the median channel's",
      value: (x) => x.outlier_ratio, show: (x) => (x.outlier_ratio === null ? "–" : `${x.outlier_ratio.toFixed(0)}×`),
    },
  ] : []),
];

function tableRow(layer, mostEffect) {
  const row = element("tr");
  for (const { title, value, show, isText } of COLUMNS) {
    const cell = element("td", isText ? "text" : "", show ? show(layer) : isText ? value(layer) : percent(value(layer)));
    if (title === "Layer") {
      cell.classList.add("name");
      cell.title = layer.name;
      cell.replaceChildren(element("bdi", "", layer.name));
    }
    if (title === "Runs on" && layer.runs_on === "simulation") cell.classList.add("simulation");
    if (title === "Effect") {
      const width = `${(100 * (layer.effect ?? 0)) / mostEffect}%`;
      cell.style.background = `linear-gradient(90deg, #fa984288 ${width}, transparent ${width})`;
    }
    row.append(cell);
  }
  row.tabIndex = 0;
  row.addEventListener("click", () => select(layer, "table"));
  row.addEventListener("keydown", (event) => event.key === "Enter" && select(layer, "table"));
  return row;
}

function drawTable() {
  const mostEffect = layers.reduce((most, layer) => Math.max(most, layer.effect ?? 0), Number.MIN_VALUE);
  const rows = new Map(layers.map((layer) => [layer, tableRow(layer, mostEffect)]));
  const [head, body] = [byId("layers").tHead.rows[0], byId("layers").tBodies[0]];
  const collator = new Intl.Collator("en", { numeric: true });

  function sort(index, rises) {
    const { value, isText } = COLUMNS[index];
    const order = (a, b) => {
      if (a === null || b === null) return (a === null) - (b === null);
      return (isText ? collator.compare(a, b) : a - b) * (rises ? 1 : -1);
    };
    for (const cell of head.cells) cell.removeAttribute("aria-sort");
    head.cells[index].setAttribute("aria-sort", rises ? "ascending" : "descending");
    body.append(...[...layers].sort((a, b) => order(value(a), value(b))).map((layer) => rows.get(layer)));
    byId("table-box").scrollTop = 0;
  }

  COLUMNS.forEach(({ title, hint, isText, rises }, index) => {
    const [cell, button] = [element("th", isText ? "text" : ""), element("button", "", title)];
    if (hint) cell.title = hint;
    cell.addEventListener("click", () => {
      const now = cell.getAttribute("aria-sort");
      sort(index, now ? now === "descending" : Boolean(isText || rises));
    });
    cell.append(button);
    head.append(cell);
  });
  sort(Math.max(COLUMNS.findIndex(({ title }) => title === "Effect"), 0), !isMeasured);

  byId("filter").addEventListener("input", (event) => {
    const wanted = event.target.value.toLowerCase();
    for (const [layer, row] of rows) {
      row.hidden = ![layer.name, layer.weight, layer.inputs, layer.runs_on].join(" ").toLowerCase().includes(wanted);
    }
  });
  selectionListeners.push((layer, from) => {
    for (const [other, row] of rows) row.classList.toggle("selected", other === layer);
    if (from !== "table") reveal(rows.get(layer), byId("table-box"), 28);
  });
}
