"""Real runs on two servers, of which one may be slowed."""

import json
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest
import recore
from playwright.sync_api import expect
from proxy import Proxy
from shards import Server, command


def train(directory, slow, traces_servers):
    """Gives the run's traces, and its shards' addresses."""
    traces = [directory / f"{name}.jsonl" for name in ("client", "shard-0", "shard-1")]
    with ExitStack() as stack:
        servers = []
        for trace in traces[1:]:
            servers.append(server := Server(None, [], {"RECORE_TRACE": str(trace)} if traces_servers else {}))
            stack.callback(server.port.close)
            stack.callback(server.stop)
        addresses = [server.address for server in servers]
        if slow is not None:
            proxy = Proxy(addresses[slow], lambda is_request, _: time.sleep(0.005) if is_request else None)
            addresses[slow] = stack.enter_context(closing(proxy)).address

        with recore.connect(addresses, "tcp") as store, recore.trace(traces[0]):
            tables = [store.create_table(name, 16, recore.SGD(0.1)) for name in ("users", "<script>")]
            for keys in np.random.default_rng(0).integers(0, 100_000, (100, 500)):
                for table in tables:
                    table.update(keys, table.read(keys))
                time.sleep(0.002)
    return traces if traces_servers else traces[:1], addresses


@pytest.mark.parametrize(
    "slow, traces_servers, remedy",
    [(0, True, "look at the network"), (1, True, "look at the network"), (0, False, "with RECORE_TRACE")],
)
def test_the_page_names_the_slow_shard(show, tmp_path, slow, traces_servers, remedy):
    traces, addresses = train(tmp_path, slow, traces_servers)
    page = show(*traces)
    expect(page.locator(".advice h2")).to_have_text([f"Shard {slow} ({addresses[slow]}) is slow"])
    expect(page.locator(".advice")).to_contain_text(remedy)
    assert page.locator("td button", has_text="<script>").count() == 2


def test_a_healthy_run_gets_no_advice(show, tmp_path):
    page = show(*train(tmp_path, None, True)[0])
    expect(page.locator(".advice h2")).to_have_text(["No problem found"])
    expect(page.locator("#shard-time svg")).to_contain_text("in the server")
    expect(page.locator("#shard-keys svg")).to_contain_text("shard 1")
    expect(page.locator("#flame svg")).to_contain_text("tcp · shard 1")


@pytest.mark.parametrize(
    "stalled, how", [(0, "read"), (1, "read"), (1, "read in the background"), (1, "write that blocks")]
)
def test_one_stall_among_many_calls_is_named(tmp_path, stalled, how):
    """At this rate, about one call in a thousand is sampled."""
    with ExitStack() as stack:
        servers = [Server(None, []) for _ in range(2)]
        for server in servers:
            stack.callback(server.port.close)
            stack.callback(server.kill)
        with recore.connect([it.address for it in servers], "tcp") as store, recore.trace(tmp_path / "t", 10):
            table, keys = store.create_table("t", 4), np.arange(100)
            many, rows = np.arange(2_000_000), np.ones((2_000_000, 4), np.float32)
            for _ in range(3000):
                table.read(keys)
            servers[stalled].freeze()
            threading.Timer(1.5 if "write" in how else 0.6, servers[stalled].thaw).start()
            if "write" in how:
                table.write(many, rows)
            elif "background" in how:
                table.read_async(keys).result()
            else:
                table.read(keys)
    (run,) = json.loads(command("report", tmp_path / "t", "--json").stdout)["runs"]
    assert [it["title"] for it in run["advice"]] == [f"Shard {stalled} ({servers[stalled].address}) stalled"]
