// Draws each [data-chart] from a figure built by tracker/dashboard/charts/figures.py. Plotly is loaded lazily.

const plotlyUrl = document.currentScript.dataset.plotly;
let plotlyLoaded;

function loadPlotly() {
  return (plotlyLoaded ??= new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src: plotlyUrl, onload, onerror }));
  }));
}

// Plotly does not support CSS variables, so the browser computes the color.
function resolveColor(element, color) {
  element.style.color = color;
  const resolved = getComputedStyle(element).color;
  element.style.color = "";
  return resolved;
}

// Return the vertical distance from `y` to a bar, which is negative inside it. A click reports every bar of its stack.
function getDistanceToBar(element, { curveNumber, pointIndex }, y) {
  const bar = element.querySelectorAll(".trace.bars")[curveNumber].querySelectorAll(".point")[pointIndex];
  const { top, bottom } = bar.getBoundingClientRect();
  return Math.max(top - y, y - bottom);
}

async function drawChart(element) {
  await loadPlotly();
  if (!element.isConnected) return;
  const source = document.getElementById(element.dataset.chart).textContent;
  const { data, layout } = JSON.parse(source, (key, value) =>
    key.endsWith("color") && typeof value === "string" ? resolveColor(element, value) : value,
  );
  layout.font.family = getComputedStyle(element).fontFamily;
  await Plotly.react(element, data, layout, { displayModeBar: false, showSendToCloud: false, responsive: true });
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", ({ points, event }) => {
    const { clientY } = event.changedTouches?.[0] ?? event;
    const getDistance = (point) => getDistanceToBar(element, point, clientY);
    const [nearest] = points.filter(({ customdata }) => customdata).toSorted((a, b) => getDistance(a) - getDistance(b));
    if (nearest) location.assign(nearest.customdata);
  });
  element.dataset.drawn = "";
}

function drawAllCharts() {
  document.querySelectorAll("[data-chart]").forEach(drawChart);
}

drawAllCharts();
document.addEventListener("htmx:afterSettle", drawAllCharts);
document.addEventListener("htmx:beforeCleanupElement", ({ target }) => {
  if (target.dataset?.drawn === "") Plotly.purge(target);
});
document.addEventListener("themechange", drawAllCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAllCharts);
