// Error by depth, and the histograms.

const PLOT_OPTIONS = { displayModeBar: false, responsive: true };
const PLOT_FONT = { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5d6778" };
const ERROR_TICKS = [1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 10];
const AXIS = { gridcolor: "#edf0f4", zeroline: false, fixedrange: true };

// Plotly reads tags and templates in its labels.
const plainLabel = (text) => text.replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);

function drawDepth() {
  const depths = layers.map((layer) => layer.depth);
  const sound = (value) => (value > 0 && value < BROKEN ? value : null);
  const names = layers.map((layer) => plainLabel(layer.name));
  const series = (field, name, style) => ({
    x: depths, y: layers.map((layer) => sound(layer[field])), name, text: names, yaxis: "y2", connectgaps: true,
    hovertemplate: `%{text}<br>${name} %{y:.2%}<extra></extra>`, ...style,
  });
  const effects = {
    type: "bar", x: depths, y: layers.map((layer) => (layer.effect ?? 0) / (totalEffect || 1)), showlegend: false,
    hovertext: layers.map((layer, index) => `${names[index]}<br>effect ${effectText(layer)}`), hoverinfo: "text",
    marker: { color: "#d9480f" },
  };
  const size = layers.length > 80 ? 4 : 6;
  const traces = [
    effects,
    series("error_accumulated", "output, accumulated", { mode: "lines", line: { color: "#2563c9", width: 1.3 } }),
    series("error_alone", "output, alone", { mode: "markers", marker: { color: "#e8890c", size } }),
    series("weight_error", "weights", { mode: "markers", marker: { color: "#8791a1", size, symbol: "circle-open" } }),
  ];
  const layout = {
    font: PLOT_FONT, margin: { l: 58, r: 6, t: 4, b: 22 }, hovermode: "closest", bargap: 0.2,
    hoverlabel: { bgcolor: "#fff", bordercolor: "#cdd3dc", font: { color: "#1c2330" } },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 0.57, yanchor: "middle", bgcolor: "#fff0" },
    xaxis: { ...AXIS, fixedrange: false, showgrid: false, anchor: "y2", range: [-1, layers.length], tickformat: "d" },
    yaxis: { ...AXIS, domain: [0.64, 1], tickformat: "~%", title: { text: "effect" }, nticks: 4 },
    yaxis2: { ...AXIS, domain: [0, 0.52], type: "log", tickvals: ERROR_TICKS, tickformat: "~%", title: { text: "relative error" } },
  };
  Plotly.newPlot("depth", traces, layout, PLOT_OPTIONS);
  byId("depth").on("plotly_click", (event) => select(layers[event.points[0].x], "depth"));
  selectionListeners.push(({ depth }) => {
    const band = { x0: depth - 0.5, x1: depth + 0.5, y0: 0, y1: 1, yref: "paper", layer: "below" };
    Plotly.relayout("depth", { shapes: [{ type: "rect", fillcolor: "#2563c926", line: { width: 0 }, ...band }] });
  });
}

function drawHistogram(box, title, histogram, clipped) {
  box.hidden = !histogram;
  if (!histogram) return;
  const { low, high, clip, counts, unit } = histogram;
  const width = (high - low) / counts.length;
  const centres = counts.map((_, index) => low + (index + 0.5) * width);
  const isOutside = (x) => clipped && (x < clip[0] || x > clip[1]);
  const range = clip ? `; the grid spans ${clip.map((end) => Number(end.toPrecision(3))).join(" to ")}` : ", in float";
  box.firstElementChild.textContent =
    `${title}${unit === "codes" ? ", over their scales" : ""}${range}${clipped ? `, ${percent(clipped)} clipped` : ""}`;
  const bars = {
    type: "bar", x: centres, y: counts.map((count) => count || null), width,
    marker: { color: centres.map((x) => (isOutside(x) ? "#d9480f" : "#6c9be0")) },
    hovertemplate: "%{y:,} near %{x:.3g}<extra></extra>",
  };
  const line = { color: "#1c2330", width: 1, dash: "dot" };
  const layout = {
    font: PLOT_FONT, margin: { l: 36, r: 4, t: 6, b: 22 },
    xaxis: { ...AXIS, showgrid: false, range: [low, high] },
    yaxis: { ...AXIS, type: "log", tickformat: "~s", dtick: Math.max(...counts) > 1e4 ? 2 : 1, range: [-0.4, Math.log10(Math.max(...counts, 1)) + 0.2] },
    shapes: (clip ?? []).map((x) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line })),
  };
  Plotly.react(box.lastElementChild, [bars], layout, PLOT_OPTIONS);
}
