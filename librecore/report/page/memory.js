// Memory by tier and by table, and the hit rate.

const shownTables = (run) => Object.entries(run.memory.tables).filter(([name]) => passes("table", name));
const tierTotals = (run, tier, tables) =>
  run.memory.times.map((_, at) => sum(tables, (tiers) => tiers[tier][at]));
const timed = (run, values) => values.map((value, at) => [run.memory.times[at], value]);
const bytesAxis = (values) => valueAxis(greatest(values, Number) * 1.12, showBytes, 2);

function peakMark(run, values) {
  const peak = greatest(values, Number);
  const at = values.indexOf(peak);
  const align = at < values.length / 2 ? "left" : "right";
  const label = {
    formatter: () => `peak ${showBytes(peak)}`,
    position: "top",
    align,
    color: themed("ink"),
    fontWeight: 600,
  };
  const data = [{ coord: [run.memory.times[at], peak] }];
  return { symbol: "circle", symbolSize: 9, silent: true, itemStyle: { color: themed("ink") }, label, data };
}

function tierChart(run) {
  const tables = shownTables(run).map(([, tiers]) => tiers);
  if (!tables.length) return null;
  const [memory, ssd] = ["memory", "ssd"].map((tier) => tierTotals(run, tier, tables));
  const line = (name, values, color, look) => ({ name, values, data: timed(run, values), color, ...look });
  const [area, dashed] = [{ areaStyle: { opacity: 0.15 } }, { lineStyle: { width: 1.5, type: "dashed" } }];
  const wholes = [
    line("budget", run.memory.budget, themed("bad"), dashed),
    line("files", run.memory.disk, PALETTE[7], dashed),
    line("whole processes", run.memory.resident, GREY, dashed),
  ];
  const rest = [line("cold rows on SSD", ssd, PALETTE[1], area), ...(filter.table === null ? wholes : [])];
  const series = [
    line("tables in memory", memory, PALETTE[0], { ...area, markPoint: peakMark(run, memory) }),
    ...rest.filter((it) => it.values.some(Boolean)),
  ];
  return overTime(series, bytesAxis(series.flatMap((it) => it.values)));
}

function tableChart(run) {
  const tables = shownTables(run).sort(
    ([, a], [, b]) => greatest(b.memory, Number) - greatest(a.memory, Number),
  );
  if (!tables.length) return null;
  const total = (some) =>
    tierTotals(
      run,
      "memory",
      some.map(([, tiers]) => tiers),
    );
  const look = { stack: "all", areaStyle: { opacity: 0.55 }, lineStyle: { width: 1 } };
  const band = (name, values, color) => ({ name, data: timed(run, values), color, ...look });
  const series = tables
    .slice(0, PALETTE.length)
    .map(([name, tiers], at) => band(name, tiers.memory, PALETTE[at]));
  const rest = tables.slice(PALETTE.length);
  if (rest.length) series.push(band(`${rest.length} more`, total(rest), GREY));
  series.at(-1).markPoint = peakMark(run, total(tables));
  return overTime(series, bytesAxis(total(tables)));
}

function hitChart(run) {
  const rate = (name, { hits, misses }, color) => {
    const data = run.memory.times.flatMap((time, at) =>
      hits[at] + misses[at] ? [[time, hits[at] / (hits[at] + misses[at])]] : [],
    );
    return { name, data, color, areaStyle: { opacity: 0.15 } };
  };
  const series = [
    rate("found in memory", run.memory, PALETTE[2]),
    rate("found on a GPU", run.memory.gpu_cache, PALETTE[3]),
  ].filter((it) => it.data.length);
  return series.length ? overTime(series, valueAxis(1, showShare)) : null;
}

function hitCurveChart(run) {
  const curves = run.hit_curves.filter((it) => passes("table", it.table) && it.points.length);
  // With one table, the curve of all is the same.
  const shown = curves.slice(curves.length === 2 && curves[0].table === null ? 1 : 0, PALETTE.length + 1);
  if (!shown.length) return null;
  const line = ({ table, points }, at) => ({
    name: table ?? "all tables",
    data: points.map((it) => [Math.log2(it.memory), it.hit_rate]),
    showSymbol: true,
    color: table === null ? themed("ink") : PALETTE[at % PALETTE.length],
  });
  const series = shown.map(line);
  const label = { formatter: "this run", color: themed("faint") };
  const own = shown[0].points.filter((it) => it.factor === 1).map((it) => ({ xAxis: Math.log2(it.memory) }));
  series[0].markLine = { symbol: "none", silent: true, label, lineStyle: { color: GREY }, precision: 9, data: own };
  return lines(series, valueAxis(1, showShare), (power) => showBytes(2 ** power), "With");
}
