"""The hit rates that a trace predicts for other budgets, beside real runs with those budgets."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import recore
from local_cluster.process import wait_until
from playwright.sync_api import expect
from shards import command

BUDGET, BATCH = 12 << 20, 1024


def zipf(rng, rows, step):
    return np.minimum((rows ** rng.random(BATCH)).astype(np.int64), rows - 1) * 7919 % rows


def uniform(rng, rows, step):
    return rng.integers(rows, size=BATCH)


def drifting(rng, rows, step):
    return (rng.integers(rows // 4, size=BATCH) + 100 * step) % rows


#: Each table's rows, width and keys. Their samples are large enough that chance gives under a point.
MIXES = {
    "skewed": {"items": (250_000, 32, zipf), "users": (240_000, 16, uniform)},
    "drifting": {"news": (200_000, 64, drifting)},
}


def hit_rates(path, memory, mix, trains, steps, trace=None):
    """Each table's, in the second half of the run. A reader loads the rows from a checkpoint."""
    rng, counts = np.random.default_rng(0), {name: np.zeros(2) for name in mix}
    if not path.exists():
        with recore.open(path) as store:
            for name, (rows, width, _) in mix.items():
                store.create_table(name, width, recore.SGD(1)).write(
                    np.arange(rows), np.ones((rows, width), "f")
                )
    with recore.trace(trace) if trace else nullcontext():
        store = recore.open(path, memory=memory, read_only=not trains)
        counted = lambda: np.array([*map(store.stats().get, ("hits", "misses"))])  # noqa: E731
        for step in range(steps):
            for name, (rows, width, draw) in mix.items():
                keys, is_counted = draw(rng, rows, step), step >= steps // 2 and step % 8 == 0
                before = counted() if is_counted else None
                store.table(name).read(keys)
                if trains:
                    store.table(name).update(keys, np.ones((BATCH, width), "f"))
                if is_counted:
                    counts[name] += counted() - before
        store.close(save=False)
    return {name: hits / (hits + misses) for name, (hits, misses) in counts.items()}


def report(trace):
    done = command("report", trace, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["runs"][0]


@pytest.mark.parametrize(
    ("mix", "trains"),
    [
        ("skewed", False),
        *(
            pytest.param(*it, marks=pytest.mark.slow)
            for it in [("skewed", True), ("drifting", False), ("drifting", True)]
        ),
    ],
)
def test_the_curve_is_within_5_points_of_real_runs(tmp_path, mix, trains):
    path, trace, steps = tmp_path / "store", tmp_path / "trace.jsonl", 1200
    hit_rates(path, 2 * BUDGET, MIXES[mix], trains, steps, trace)
    curves = {it["table"]: it["points"] for it in report(trace)["hit_curves"]}
    assert set(curves) == {None, *MIXES[mix]}
    for factor in (0.75, 1, 1.5, 2):
        real = hit_rates(path, int(2 * BUDGET * factor), MIXES[mix], trains, steps)
        predicted = {
            name: next(it["hit_rate"] for it in curves[name] if it["factor"] == factor) for name in real
        }
        assert predicted == pytest.approx(real, abs=0.05), factor


def test_the_page_and_the_advice_say_what_more_memory_would_buy(tmp_path, show):
    mix = {"<b>": (100_000, 64, uniform), "__proto__": (2000, 8, uniform)}
    hit_rates(tmp_path / "store", BUDGET, mix, False, 300, trace := tmp_path / "trace.jsonl")
    [advice] = [it for it in report(trace)["advice"] if it["title"] == "The hit rate is low"]
    assert advice["remedy"].endswith("With 3 times the memory, 36 MiB, the rate would be about 100%.")
    page = show(trace)
    labels = lambda: {it.strip() for it in page.locator("#hit-curve svg text").all_text_contents()}  # noqa: E731
    assert {"all tables", "<b>", "__proto__", "this run", "16 MiB", "100%"} <= labels()
    page.select_option("#table", "<b>")
    expect(page.locator("#hit-curve")).to_be_visible()
    assert "<b>" in labels() and not {"all tables", "__proto__"} & labels()


def test_shards_add_up_and_count_once(tmp_path):
    with recore.trace(trace := tmp_path / "trace.jsonl"):
        servers = [recore.serve(path=tmp_path / name, memory=BUDGET // 2) for name in "ab"]
        with recore.connect([it.address for it in servers]) as store:
            table, rng = store.create_table("t", 64), np.random.default_rng(0)
            table.write(np.arange(100_000), np.ones((100_000, 64), "f"))
            for step in range(200):
                table.read(uniform(rng, 100_000, step))
            stats = store.stats()
        for server in servers:
            server.close()
    _, curve = report(trace)["hit_curves"]
    [own] = [it for it in curve["points"] if it["factor"] == 1]
    assert 100 * BATCH <= curve["uses"] <= 200 * BATCH and own["memory"] == BUDGET
    assert own["hit_rate"] == pytest.approx(stats["hits"] / (200 * BATCH), abs=0.05)


def test_a_second_trace_has_only_its_own_uses(tmp_path):
    with recore.open(tmp_path / "store", memory=BUDGET) as store:
        table, rng = store.create_table("t", 64), np.random.default_rng(0)
        table.write(np.arange(100_000), np.ones((100_000, 64), "f"))
        with recore.trace(tmp_path / "first.jsonl"):
            for step in range(300):
                table.read(uniform(rng, 100_000, step))
        with recore.trace(trace := tmp_path / "second.jsonl"):
            wait_until(lambda: '"kind":"memory"' in trace.read_text())
            for _ in range(50):
                table.read(np.arange(BATCH))
    _, curve = report(trace)["hit_curves"]
    assert curve["uses"] <= 50 * BATCH and min(it["hit_rate"] for it in curve["points"][3:]) > 0.9


def test_a_short_trace_of_a_warm_store_gives_no_curve(tmp_path):
    with recore.open(tmp_path / "store", memory=BUDGET) as store:
        table, rng = store.create_table("t", 64), np.random.default_rng(0)
        table.write(np.arange(100_000), np.ones((100_000, 64), "f"))
        with recore.trace(trace := tmp_path / "trace.jsonl"):
            wait_until(lambda: '"kind":"memory"' in trace.read_text())
            for step in range(40):
                table.read(uniform(rng, 100_000, step))
    run = report(trace)
    assert run["hit_curves"] == [] and "are unknown: 1. Trace for longer" in run["notes"][0]
