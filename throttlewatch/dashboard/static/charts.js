// Draws each element with a `data-figure`, in the theme's colours. Plotly is fetched only by pages that chart.
const charts = (() => {
  let loading;
  let settledAt = 0;

  function plotly() {
    return (loading ??= new Promise((resolve, reject) => {
      const src = document.querySelector("meta[name=plotly]").content;
      document.head.append(Object.assign(document.createElement("script"), { src, onload: resolve, onerror: reject }));
    }));
  }

  function themed(json) {
    const probe = document.body.appendChild(document.createElement("i"));
    const colours = {}; // Each look-up makes the browser work out styles again.
    const figure = JSON.parse(json, (_, value) => {
      if (typeof value !== "string" || !/^var\(--[a-z-]+\)$/.test(value)) return value;
      if (!colours[value]) probe.style.color = value;
      return (colours[value] ??= getComputedStyle(probe).color);
    });
    probe.remove();
    return figure;
  }

  function zoom(...ends) {
    if (Date.now() < settledAt) return;
    settledAt = Date.now() + 300;
    const [from, to] = ends.map((ms) => `${new Date(ms).toISOString().slice(0, 19)}Z`);
    pages.go(location.href, { changes: { range: "", before: "", page: "", from, to } });
  }

  function listen(element) {
    // Plotly leaves out the parts of a time that are zero, down to the bare date.
    const instantMs = (text) => Date.parse(`${text.replace(" ", "T")}${"T00:00".slice(text.length - 10)}Z`) - element.layout.meta.offset * 1000;
    element.on("plotly_relayout", (change) => {
      const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (ends[0] && ends[1]) zoom(...ends.map(instantMs));
    });
    element.on("plotly_click", ({ points, event }) => {
      const step = element.layout.meta.step * 1000;
      if (!step || event.pointerType === "touch" || !matchMedia("(hover: hover)").matches) return;
      const first = instantMs(element.data[0].x[0]);
      const point = points[0];
      const start = point.data.type === "heatmap" ? first + point.pointNumber[1] * step : instantMs(point.data.x[point.pointNumber]);
      zoom(start, start + step);
    });
  }

  async function draw(element) {
    await plotly();
    if (!element.isConnected) return;
    const { data, layout } = themed(element.dataset.figure);
    if (!matchMedia("(hover: hover)").matches) layout.dragmode = false; // A finger should scroll the page.
    const isNew = !element.layout;
    const config = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false, showAxisDragHandles: false };
    await Plotly.react(element, data, layout, config);
    if (isNew && layout.meta) listen(element);
  }

  const within = (root) => [...root.querySelectorAll("[data-figure]")];
  const drawAll = (root = document) => Promise.all(within(root).map(draw));
  const discard = (elements) => elements.filter((element) => element.layout).forEach((element) => Plotly.purge(element));

  if (document.querySelector("[data-panel^='/panels/timeline']")) plotly(); // While the server works on the first figure.
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawAll());
  return { within, drawAll, discard };
})();
