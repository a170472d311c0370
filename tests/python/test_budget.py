"""The memory that a process really takes, beside its stores' budgets."""

import pytest
import recore

PRELUDE = """
import os, numpy as np, recore
path = os.environ["STORE"]
def mebibytes(field):
    return int(next(it for it in open("/proc/self/status") if it.startswith(field)).split()[1]) >> 10
start = mebibytes("VmRSS")
"""

#: What `docs/guides/storage.md` allows beyond the budget.
BUFFERS = 28


def test_a_reader_follows_rewrites_within_its_budget(tmp_path, python):
    code = """
import subprocess, sys
writer = '''
import sys, numpy as np, recore
with recore.open(sys.argv[1], keep=1) as store:
    keys = np.arange(int(sys.argv[3]))
    store.create_table("t", 4, exist_ok=True).write(keys, np.full((len(keys), 4), float(sys.argv[2])))
'''
def rewrite(value, count=2_000_000):
    subprocess.run([sys.executable, "-c", writer, path, str(value), str(count)], check=True)
rewrite(0)
reader = recore.open(path, read_only=True, memory="64MiB", follow=0)
for value, count in [(1, 2_000_000), (2, 2_000_000), (3, 900_000), (4, 10_000)]:
    rewrite(value, count)
    assert reader.refresh() and (reader.table("t").read(np.arange(10_000)) == value).all()
print(mebibytes("VmHWM") - start)
"""
    done = python(PRELUDE + code, STORE=str(tmp_path))
    assert int(done.stdout or done.stderr) < 64 + BUFFERS


def test_a_dropped_table_gives_its_index_back(tmp_path, python):
    code = """
store = recore.open(path, memory="72MiB")
for name in "ab":
    table = store.create_table(name, 4)
    for first in range(0, 2_000_000, 20_000):
        table.write(np.arange(first, first + 20_000), np.ones((20_000, 4), np.float32))
    store.drop_table(name)
# A round of compaction that is under way holds the table until it ends.
import time
deadline = time.monotonic() + 5
while mebibytes("VmRSS") - start >= 28 and time.monotonic() < deadline:
    time.sleep(0.01)
print(mebibytes("VmHWM") - start, mebibytes("VmRSS") - start)
"""
    done = python(PRELUDE + code, STORE=str(tmp_path))
    peak, left = map(int, (done.stdout or done.stderr).split())
    assert peak < 72 + BUFFERS and left < BUFFERS


@pytest.mark.slow
def test_a_thousand_tables_keep_to_the_budget_and_to_few_files(tmp_path, python):
    code = """
code = mebibytes("RssFile")  # The library's own pages come in as it runs, and are no buffers.
store = recore.open(path, memory="64MiB")
tables = [store.create_table(str(number), 128) for number in range(1000)]
for turn in range(6):
    for table in tables:
        table.write(np.arange(turn * 50, (turn + 1) * 50), np.ones((50, 128), np.float32))
    if turn % 2:
        store.checkpoint()
store.flush()
print(mebibytes("VmHWM") - start - (mebibytes("RssFile") - code), len(os.listdir(path)))
"""
    done = python(PRELUDE + code, STORE=str(tmp_path))
    peak, files = map(int, (done.stdout or done.stderr).split())
    assert peak < 64 + BUFFERS and files < 3000
    assert len(recore.open(tmp_path, read_only=True).table("999")) == 300
