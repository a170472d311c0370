// The top of the page: advice, then the whole run's figures. The filter leaves it alone.

function overview(run) {
  const card = (className, title, ...lines) =>
    element(
      "div",
      { className },
      element("h2", {}, title),
      lines.map((line) => element("p", {}, line)),
    );
  const advice = run.advice.map((it) => card("advice", it.title, it.evidence, it.remedy));
  const [hits, misses] = [run.memory.hits, run.memory.misses].map((counts) => sum(counts, Number));
  const cache = Object.fromEntries(
    Object.entries(run.memory.gpu_cache).map(([name, counts]) => [name, sum(counts, Number)]),
  );
  const cacheFigures = () => [
    ["GPU hit rate", showShare(cache.hits / (cache.hits + cache.misses))],
    ["Fetched to GPU", showBytes(cache.fetched_bytes)],
    ["Written back", showBytes(cache.written_bytes)],
    ["Waiting for rows", showTime(cache.wait)],
  ];
  const peak = greatest(tierTotals(run, "memory", Object.values(run.memory.tables)), Number);
  const figures = [
    ["Duration", showTime(run.duration)],
    ["In calls", showShare(run.busy)],
    ["Calls", showCount(sum(run.groups, (it) => it.calls))],
    ["Keys", showCount(sum(run.groups, (it) => it.keys))],
    peak > 0 && ["Peak memory", showBytes(peak)],
    hits + misses > 0 && ["Hit rate", showShare(hits / (hits + misses))],
    ...(cache.hits + cache.misses > 0 ? cacheFigures() : []),
  ];
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const processes = run.processes === 1 ? "1 process" : `${run.processes} processes`;
  const source = `${run.files.join(", ")}: ${showWhole(run.spans)} spans from ${processes}.`;
  return element(
    "section",
    {},
    advice.length ? advice : run.groups.length > 0 && card("advice none", "No problem found"),
    element("div", {}, run.summary),
    element("dl", {}, figures.filter(Boolean).map(figure)),
    element("p", {}, badge(run), [source, ...run.notes].join(" ")),
  );
}
