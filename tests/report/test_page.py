"""The page, in a browser."""

import json
import re
import time

import pytest
from playwright.sync_api import expect
from traces import CLIENT, EPOCH, HOT_KEY, Training

PANELS = ["shard-time", "shard-keys", "latency", "time", "flame", "step", "tiers", "tables", "keys", "hits"]


@pytest.fixture
def trace(tmp_path):
    return Training().write(tmp_path / "trace.jsonl")


def column(page, title):
    titles = page.locator("#operations th").all_text_contents()
    return page.locator(f"#operations td:nth-child({titles.index(title) + 1})").all_inner_texts()


def labels(page, panel):
    return [text.strip() for text in page.locator(f"#{panel} svg text").all_text_contents()]


def test_every_chart_is_drawn(show, trace):
    page = show(trace)
    expect(page.locator("#overview h2")).to_have_text("No problem found")
    assert [it.get_attribute("id") for it in page.locator("main section").all()] == PANELS
    for panel in PANELS:
        assert page.locator(f"#{panel} svg path").count() >= 4, panel
        assert not re.search("NaN|undefined|null", " ".join(labels(page, panel))), panel
    assert "peak 32 MiB" in labels(page, "tiers") and "peak 32 MiB" in labels(page, "tables")
    assert f"users · {HOT_KEY}" in labels(page, "keys")
    assert {"pool · users", "outside recore", "step · 2 tables"} <= set(labels(page, "step"))
    assert page.locator("dd").all_text_contents()[2:] == ["1.2k", "1.6M", "32 MiB", "95%"]


def test_the_table_sorts(show, trace):
    page = show(trace)
    assert column(page, "Table") == ["2 tables", "items", "users"]
    assert column(page, "Shape") == ["500 × 64", "250 × 64", "250 × 64"]  # noqa: RUF001
    assert column(page, "Calls") == ["400"] * 3
    for title, tables in [
        ("Keys/s", ["users", "items", "2 tables"]),
        ("Keys/s", ["2 tables", "items", "users"]),
        ("Operation", ["items", "users", "2 tables"]),
    ]:
        page.locator("th button", has_text=title).click()
        assert column(page, "Table") == tables


def test_the_filter_drives_the_table_and_the_charts(show, trace):
    page = show(trace)

    def drawn():
        return {panel: labels(page, panel) for panel in PANELS}

    everything = drawn()
    page.select_option("#operation", "pool")
    assert column(page, "Table") == ["items", "users"]
    pools = drawn()
    for panel in ("latency", "time", "flame"):
        assert "step" in " ".join(everything[panel]) and "step" not in " ".join(pools[panel]), panel
    assert all(pools[panel] != everything[panel] for panel in ("shard-time", "shard-keys", "keys"))

    page.locator("td button", has_text="users").click()
    assert (column(page, "Table"), page.input_value("#table")) == (["users"], "users")
    assert "pool · users" in labels(page, "latency") and "peak 16 MiB" in labels(page, "tiers")
    assert "items" not in " ".join(labels(page, "tables") + labels(page, "keys"))

    page.click("#clear")
    assert drawn() == everything


def test_the_flame_graph_zooms(show, trace):
    page = show(trace)

    def frame(name):
        return page.locator("#flame svg text", has_text=re.compile(rf"^{name}\s"))

    expect(frame("server update")).to_have_count(2)
    frame("pool").click(force=True)
    expect(frame("step")).to_have_count(0)
    frame("tcp · shard 1").click(force=True)
    expect(frame("tcp · shard 0")).to_have_count(0)
    expect(frame("server read · shard 1")).to_have_count(1)
    frame("all").click(force=True)
    expect(frame("step")).to_have_count(1)


@pytest.mark.parametrize(
    "name", ["<script>", "{a|b}&lt;</script><img src=x onerror=alert(1)><!--", "__proto__"]
)
def test_a_name_stays_text(show, tmp_path, name):
    page = show(Training([name, "z"]).write(tmp_path / "<img src=y>.jsonl", steps=10))
    expect(page.locator("#overview")).to_contain_text("<img src=y>.jsonl")
    page.select_option("#table", index=1)
    assert column(page, "Table") == [f"{name} and 1 more", name]
    assert any(label.startswith(name[:27]) for label in labels(page, "tables"))
    for panel in ("latency", "tables", "keys"):
        page.locator(f"#{panel} .chart").hover(position={"x": 450, "y": 120})
        expect(page.locator(f"#{panel} .tip")).to_contain_text(name[:27])
    assert (page.locator("script").count(), page.locator("img").count()) == (4, 0)


def test_the_policy_forbids_requests_and_other_scripts(browser, show, trace):
    with browser.new_page() as page:
        page.goto(show(trace).url)
        page.evaluate("""() => {
            window.refused = [];
            addEventListener("securitypolicyviolation", (event) => refused.push(event.effectiveDirective));
            document.body.append(Object.assign(document.createElement("script"), { text: "ran = true" }));
            fetch("data:,").catch(() => {});
        }""")
        deadline = time.monotonic() + 30
        while len(refused := page.evaluate("refused")) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert sorted(refused) == ["connect-src", "script-src-elem"]


def test_two_runs_stand_side_by_side(show, trace, tmp_path):
    page = show(Training(delay=2000).write(tmp_path / "slow.jsonl"), "--against", trace)
    expect(page.locator("#overview h2")).to_have_text(["Shard 1 (10.0.0.2:7411) is slow", "No problem found"])
    assert column(page, "Run") == ["A", "B"] * 3
    assert 2.9 < float(column(page, "p50, A / B")[4][:-1]) < 3.2
    for panel in PANELS:
        left, right = (chart.bounding_box() for chart in page.locator(f"#{panel} svg").all())
        assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    assert labels(page, "shard-time").count("2.5 ms") == 2  # The axes are alike.


@pytest.mark.parametrize("lines", [1, 500])
def test_a_trace_cut_short_loads(show, trace, lines):
    trace.write_text("".join(trace.read_text().splitlines(keepends=True)[: lines + 1])[:-20])
    page = show(trace)
    expect(page.locator("#overview")).to_contain_text("cut short or damaged: 1.")
    assert len(column(page, "Calls")) == (3 if lines == 500 else 0)


def test_a_million_spans_make_a_small_page(show, tmp_path):
    # Encoding them all would take longer than reading them, so a few are copied, with new ids and times.
    few = Training().write(trace := tmp_path / "trace.jsonl", steps=372).read_text()
    with trace.open("w") as file:
        for copy in range(100):
            ids = {f'"{field}": "0000': f'"{field}": "{copy:04x}' for field in ("trace", "id", "parent")}
            text = few.replace('"start": 18000000', f'"start": 180000{copy:02}')
            for old, new in ids.items():
                text = text.replace(old, new)
            file.write(text)
    page = show(trace)
    trace.unlink()
    expect(page.locator("#overview")).to_contain_text("1,004,400 spans")
    assert column(page, "Calls") == ["148,800"] * 3
    assert len(page.text_content("#data")) < 50_000


def test_a_gpus_cache_has_its_figures_and_its_line(show, trace):
    with trace.open("a") as file:
        for tick in range(5):
            each = {
                "hits": 75,
                "misses": 25,
                "fetched_bytes": 1 << 20,
                "written_bytes": 1 << 10,
                "wait": 5000,
            }
            whose = {"process": CLIENT, "time": EPOCH + tick * 250e3, "store": "caches", "tables": {}}
            counts = {name: tick * count for name, count in each.items()}
            print(json.dumps({"kind": "memory", **whose, "gpu_cache": counts}), file=file)
    page = show(trace)
    assert page.locator("dd").all_text_contents()[5:] == ["95%", "75%", "4 MiB", "4 KiB", "20 ms"]
    assert "found on a GPU" in labels(page, "hits")
