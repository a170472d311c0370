// Lays out the page, and draws it again when the filter changes.

// A panel that no run has data for is left out.
const PANELS = [
  {
    id: "shard-time",
    chart: shardTimeChart,
    title: "Time by shard",
    hint: "The mean request. A call waits for its slowest shard.",
  },
  { id: "shard-keys", chart: shardKeysChart, title: "Keys by shard", hint: "Shares should be about even." },
  {
    id: "latency",
    chart: latencyChart,
    title: "Latency over time",
    hint: "Solid lines are p50, and dashed ones p99.",
  },
  {
    id: "time",
    chart: timeChart,
    title: "Time by operation",
    hint: "With each one's share of the time in all calls.",
  },
  {
    id: "flame",
    chart: flameChart,
    title: "Flame graph",
    hint: "Click a frame to zoom, and “all” to go back. Spans that overlap share their parent's width.",
    isWide: true,
  },
  {
    id: "step",
    chart: stepChart,
    title: "A step",
    hint: "From lookups to updates. Arrows follow the tables.",
    isWide: true,
  },
  { id: "tiers", chart: tierChart, title: "Memory by tier", hint: "Of all stores and shards." },
  {
    id: "tables",
    chart: tableChart,
    title: "Memory by table",
    hint: "Stacked, with the largest at the bottom.",
  },
  {
    id: "keys",
    chart: keysChart,
    title: "Hottest keys",
    hint: "Estimated uses, with each key's share of its table's.",
  },
  { id: "hits", chart: hitChart, title: "Hit rate", hint: "Of whole stores, whatever the filter." },
  {
    id: "hit-curve",
    chart: hitCurveChart,
    title: "Hit rate by memory",
    hint: "What other budgets would give the most used tables, without prefetching.",
  },
].filter((panel) => RUNS.some((run) => panel.chart(run, 1)));

function addPanel(panel) {
  const cell = (run) =>
    element(
      "div",
      {},
      badge(run),
      element("div", { className: "chart" }),
      element("p", { className: "empty" }, "Nothing to show"),
    );
  const runs = element("div", { className: "runs" }, RUNS.map(cell));
  const [title, hint] = [element("h2", {}, panel.title), element("p", {}, panel.hint)];
  document
    .querySelector("main")
    .append(element("section", { id: panel.id, className: panel.isWide ? "wide" : "" }, title, hint, runs));
}

// Gives the runs' axes the same range, so that they can be compared by eye.
function fitAxes(options) {
  const axes = options.flatMap((option) => [option?.xAxis, option?.yAxis]).filter((axis) => axis?.fit);
  const [least, most] = [Math.min(...axes.map((it) => it.fit.least)), greatest(axes, (it) => it.fit.most)];
  const decades = { min: 10 ** Math.floor(Math.log10(least)), max: 10 ** Math.floor(Math.log10(most) + 1) };
  for (const axis of axes) Object.assign(axis, axis.type === "log" ? decades : ticks(most, axis.fit.base));
}

function drawPanel(panel) {
  const boxes = [...document.querySelectorAll(`#${panel.id} .chart`)];
  const options = RUNS.map((run, at) => panel.chart(run, boxes[at].parentElement.clientWidth));
  fitAxes(options);
  boxes.forEach((box, at) => {
    echarts.dispose(box);
    [box.hidden, box.nextSibling.hidden] = [!options[at], !!options[at]];
    if (!options[at]) return;
    const { height = 250, onClick, ...option } = options[at];
    box.style.height = `${height}px`;
    const look = {
      backgroundColor: themed("card"),
      borderColor: themed("line"),
      textStyle: { color: themed("ink"), fontSize: 12 },
    };
    const tooltip = { ...option.tooltip, ...look, confine: true };
    const chart = echarts.init(box, null, { renderer: "svg" });
    chart.setOption({
      ...option,
      tooltip,
      animation: false,
      textStyle: { fontFamily: "system-ui, sans-serif" },
    });
    // A chart must not be disposed of while it handles an event.
    if (onClick) chart.on("click", (event) => setTimeout(() => (onClick(event), drawPanel(panel))));
  });
}

const CHOICES = {
  operation: [...OPERATIONS].sort(),
  table: distinct(
    RUNS.flatMap((run) => [
      ...run.groups.flatMap((it) => it.tables.map((shape) => shape.table)),
      ...Object.keys(run.memory.tables),
    ]),
  ).sort(new Intl.Collator("en", { numeric: true }).compare),
};

function draw() {
  drawOperations();
  PANELS.forEach(drawPanel);
}

function setFilter(change) {
  Object.assign(filter, change);
  for (const field in filter)
    document.getElementById(field).selectedIndex = CHOICES[field].indexOf(filter[field]) + 1;
  document.getElementById("clear").hidden = filter.operation === null && filter.table === null;
  zooms.clear();
  draw();
}

const clearFilter = () => setFilter({ operation: null, table: null });

for (const field in filter) {
  const select = document.getElementById(field);
  select.append(...["all", ...CHOICES[field]].map((name) => element("option", {}, name)));
  select.onchange = () => setFilter({ [field]: CHOICES[field][select.selectedIndex - 1] ?? null });
}
document.getElementById("clear").onclick = clearFilter;
document.getElementById("overview").append(...RUNS.map(overview));
document.body.classList.toggle("compared", RUNS.length > 1);
PANELS.forEach(addPanel);
clearFilter();

let resizing;
addEventListener("resize", () => (clearTimeout(resizing), (resizing = setTimeout(draw, 100))));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
