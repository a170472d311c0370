// The data, the filter, and what all charts share.

const RUNS = JSON.parse(document.getElementById("data").textContent);
const badge = (run) => RUNS.length > 1 && element("span", { className: "badge" }, "AB"[RUNS.indexOf(run)]);

// Null lets everything pass.
const filter = { operation: null, table: null };
const passes = (field, value) => filter[field] === null || filter[field] === value;
const isShown = (group) =>
  passes("operation", group.operation) &&
  (filter.table === null || group.tables.some((shape) => shape.table === filter.table));
const shownGroups = (run) => run.groups.filter(isShown);

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const PALETTE = ["#4c7be0", "#f0a03c", "#3fae8c", "#9a6fd8", "#45b3d4", "#d877ad", "#9bb544", "#b08968"];
const GREY = "#9aa3b4";
const OPERATIONS = distinct(RUNS.flatMap((run) => run.operations.map((it) => it.operation)));
const colourOf = (operation) => PALETTE[OPERATIONS.indexOf(operation) % PALETTE.length];

// A tooltip's content, from pairs of a name and a value. ECharts would take a string for HTML.
function tip(title, rows) {
  const line = (cells) =>
    element(
      "div",
      {},
      cells.map((cell) => element("span", {}, cell)),
    );
  return element("div", { className: "tip" }, element("b", {}, title), rows.map(line));
}

// An axis from zero. The page fits it to the `most` of both runs, with ticks that are round in `base`.
function valueAxis(most, show, base = 10) {
  return {
    type: "value",
    fit: { most, base },
    axisLine: { show: false },
    axisTick: { show: false },
    axisLabel: { formatter: show, color: themed("faint"), hideOverlap: true },
    splitLine: { lineStyle: { color: themed("line") } },
  };
}

function ticks(most, base) {
  const power = base ** Math.floor(Math.log(most / 5) / Math.log(base));
  const interval = [1, 2, 5, 10].map((step) => step * power).find((step) => step * 5 >= most);
  return most > 0 ? { min: 0, interval, max: Math.ceil(most / interval) * interval } : {};
}

function legend(names) {
  const [textStyle, formatter] = [{ color: themed("ink") }, (name) => shorten(name, 28)];
  const marks = { icon: "roundRect", itemWidth: 12, itemHeight: 12, pageTextStyle: textStyle };
  return { type: "scroll", top: 0, left: 0, data: names, textStyle, formatter, ...marks };
}

const GRID = { left: 4, right: 24, top: 36, bottom: 4, outerBoundsMode: "same" };

// Lines of [time, value].
const overTime = (series, yAxis) => lines(series, yAxis, showTime, "At");

// Lines of [x, value]. A tooltip's title is the preposition, and then x.
function lines(series, yAxis, showX, preposition) {
  const show = yAxis.axisLabel.formatter;
  const line = (point) => [point.seriesName + (series[point.seriesIndex].detail ?? ""), show(point.value[1])];
  const xAxis = {
    ...valueAxis(0, showX),
    fit: null,
    min: "dataMin",
    max: "dataMax",
    splitLine: { show: false },
  };
  Object.assign(xAxis.axisLabel, { showMinLabel: false, showMaxLabel: false });
  // ECharts uses names as keys of objects, so "__proto__" must not be one.
  const name = (it) => `${it.name} `;
  const marks = { type: "line", symbol: "circle", symbolSize: 5 };
  const look = (it) => ({ ...marks, showSymbol: it.data.length < 4, ...it, name: name(it) });
  return {
    grid: GRID,
    legend: legend(distinct(series.map(name))),
    tooltip: {
      trigger: "axis",
      formatter: (points) => tip(`${preposition} ${showX(points[0].value[0])}`, points.map(line)),
    },
    xAxis,
    yAxis,
    series: series.map(look),
  };
}

// A bar for each name, of one or more stacked series. `describe` gives a bar's tooltip, and `label` its label.
function bars(names, series, xAxis, label, describe) {
  const shown = {
    show: true,
    position: "right",
    color: themed("ink"),
    formatter: (it) => label(it.dataIndex),
  };
  const look = (it) => ({
    type: "bar",
    stack: "all",
    barMaxWidth: 26,
    label: it === series.at(-1) ? shown : {},
    ...it,
  });
  return {
    grid: { ...GRID, top: series.length > 1 ? GRID.top : 4, right: 64 },
    legend: { ...legend(series.map((it) => it.name)), show: series.length > 1 },
    tooltip: {
      trigger: "axis",
      axisPointer: { type: "none" },
      formatter: (points) => describe(points[0].dataIndex),
    },
    xAxis,
    yAxis: {
      type: "category",
      inverse: true,
      // By position, since ECharts would join bars whose names are equal.
      data: names.map((_, at) => at),
      axisLine: { lineStyle: { color: themed("line") } },
      axisLabel: { color: themed("ink"), formatter: (at) => names[at] },
    },
    series: series.map(look),
  };
}
