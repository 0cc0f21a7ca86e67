// The graph: one foldable row for each block, drawn when it is first opened.

const GROUP_COLOURS = ["#2563c9", "#9c36b5", "#0c8599", "#5c940d"];
const PADDING = 12;
let scale = colourScale("effect");
const painted = []; // [element, its layer]
const groupsAt = new Map(); // a node's id to its places in scale groups

function shape(tag, attributes, parent, text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (text !== undefined) made.textContent = text;
  parent.append(made);
  return made;
}

function paint([item, layer]) {
  if (item instanceof SVGElement) item.querySelector("rect").style.fill = scale.colour(layer);
  else item.style.background = scale.colour(layer);
  item.classList.toggle("dark", scale.isDark(layer));
  item.classList.toggle("selected", layer === selected);
}

function drawEdge({ points, codes }, svg) {
  const [x, y] = points.slice(-2);
  const angle = Math.atan2(y - points.at(-3), x - points.at(-4)) * (180 / Math.PI);
  const className = codes ? "edge codes" : "edge";
  shape("path", { class: className, d: `M${points.slice(0, 2)}C${points.slice(2)}` }, svg);
  shape("path", { class: className, d: "M-4,-3L0,0L-4,3", transform: `translate(${x},${y}) rotate(${angle})` }, svg);
}

function drawTags(node, holder, width, height) {
  for (const { group, index, isSource } of groupsAt.get(node.id) ?? []) {
    const colour = GROUP_COLOURS[index % GROUP_COLOURS.length];
    const place = { cx: (isSource ? 1 : -1) * (width / 2 - 2), cy: (isSource ? 1 : -1) * (height / 2 - 2), r: 4.5 };
    const tag = shape("circle", { class: "tag", stroke: colour, fill: isSource ? "#fff" : colour, ...place }, holder);
    shape("title", {}, tag, `Scale group: ${group.name}`);
    const members = new Set([...group.sources, ...group.sinks]);
    const mark = (isOn) => {
      for (const other of byId("graph").querySelectorAll(".node")) {
        other.classList.toggle("in-group", isOn && members.has(other.dataset.id));
      }
    };
    tag.addEventListener("pointerenter", () => mark(true));
    tag.addEventListener("pointerleave", () => mark(false));
  }
}

function drawNode(node, svg) {
  const [x, y, width, height] = node.box;
  const holder = shape("g", { class: `node ${node.role}`, transform: `translate(${x},${y})` }, svg);
  holder.dataset.id = node.id ?? "";
  const rx = node.role === "rounding" ? height / 2 : 5;
  shape("rect", { x: -width / 2, y: -height / 2, width, height, rx }, holder);
  shape("title", {}, holder, [node.layer, node.hint].filter(Boolean).join("\n"));
  shape("text", { y: node.note ? -7 : 0 }, holder, node.label);
  if (node.note) shape("text", { class: "note", y: 8 }, holder, node.note);
  drawTags(node, holder, width, height);
  if (node.role !== "layer") return;
  painted.push([holder, layerNamed.get(node.layer)]);
  paint(painted.at(-1));
  holder.addEventListener("click", () => select(layerNamed.get(node.layer), "graph"));
}

function drawBlock(block, row) {
  if (row.querySelector(".drawing")) return;
  const [width, height] = [block.width + 2 * PADDING, block.height + 2 * PADDING];
  const drawing = element("div", "drawing");
  const svg = shape("svg", { width, height, viewBox: `${-PADDING} ${-PADDING} ${width} ${height}` }, drawing);
  for (const edge of block.edges) drawEdge(edge, svg);
  for (const node of block.nodes) drawNode(node, svg);
  row.append(drawing);
}

function blockRow(block, index) {
  const [row, summary, chips] = [element("details", "block"), element("summary"), element("span", "chips")];
  const own = [...new Set(block.nodes.map((node) => layerNamed.get(node.layer)))].filter(Boolean);
  for (const layer of own) {
    const chip = element("span", "chip");
    chip.title = layer.name;
    chip.addEventListener("click", (event) => {
      event.preventDefault();
      select(layer, "graph");
    });
    chips.append(chip);
    painted.push([chip, layer]);
  }
  const share = own.reduce((sum, layer) => sum + (layer.effect ?? 0), 0) / (totalEffect || 1);
  const total = isMeasured ? `${(100 * share).toFixed(1)}% of effect` : bytes(own.reduce((n, x) => n + x.nbytes, 0));
  summary.append(element("span", "number", index), element("span", "name", block.title), chips);
  summary.append(element("span", "total", total));
  row.append(summary);
  row.addEventListener("toggle", () => row.open && drawBlock(block, row));
  return { block, row, own };
}

function recolour() {
  const field = byId("colour").value;
  const label = field === "effect" ? figure : percent;
  scale = colourScale(field);
  byId("legend-low").textContent = label(scale.low);
  byId("legend-high").textContent = label(scale.high);
  painted.forEach(paint);
}

function drawGraph() {
  report.graph.groups.forEach((group, index) => {
    for (const id of [...group.sources, ...group.sinks]) {
      groupsAt.set(id, [...(groupsAt.get(id) ?? []), { group, index, isSource: group.sources.includes(id) }]);
    }
  });
  const rows = report.graph.blocks.map(blockRow);
  const setOpen = ({ block, row }, isOpen) => {
    if (isOpen) drawBlock(block, row);
    row.open = isOpen;
  };
  byId("graph").append(...rows.map(({ row }) => row));
  byId("unfold-all").addEventListener("click", () => rows.forEach((row) => setOpen(row, true)));
  byId("fold-all").addEventListener("click", () => rows.forEach((row) => setOpen(row, false)));
  byId("colour").addEventListener("change", recolour);
  byId("colour-label").hidden = byId("legend").hidden = !isMeasured;
  byId("legend").querySelector("i").style.background = RAMP_CSS;
  recolour();

  let openedForSelection = null;
  selectionListeners.push((layer, from) => {
    const holder = rows.find(({ own }) => own.includes(layer));
    if (holder && from !== "graph") {
      if (openedForSelection && openedForSelection !== holder) setOpen(openedForSelection, false);
      if (!holder.row.open) openedForSelection = holder;
      setOpen(holder, true);
      const spare = Math.max(byId("graph").clientHeight - holder.row.offsetHeight, 0);
      byId("graph").scrollTop = holder.row.offsetTop - spare / 2;
    }
    painted.forEach(paint);
  });
}
