"""Stores with a directory: reopening, keeping, rolling back, copying and following checkpoints."""

import os
import re
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import recore

EDGE_KEYS = [0, 1, *range(-7, 0), 2**32 + 1, -(2**63), 2**63 - 1]


@pytest.fixture(params=[None, "memory", "ssd"])
def tier(request):
    """Options that keep every row in memory, or almost none, with the index here or there."""
    return {} if request.param is None else {"memory": 150_000, "index": request.param}


@pytest.fixture(params=["embedded", "served"])
def opened(request):
    """`recore.open`, or its like for three servers that stop with the `with` block."""

    @contextmanager
    def served(path, create=True, **options):
        with ExitStack() as stack:
            servers = [stack.enter_context(recore.serve(path=path / shard, **options)) for shard in "012"]
            yield stack.enter_context(recore.connect([server.address for server in servers]))

    return served if request.param == "served" else recore.open


def contents(table):
    return {
        int(key): row.tolist() for keys, rows in table.scan() for key, row in zip(keys, rows, strict=True)
    }


def segments(path):
    return set(Path(path).rglob("*.segment"))


def test_everything_about_a_table_outlives_the_store(opened, tmp_path, tier, rows_of):
    settings = {"optimizer": recore.Adam(), "init": recore.Normal(), "dtype": "bf16", "ttl_steps": 9}
    with opened(tmp_path / "a b/ü", **tier) as store:
        table = store.create_table("../t\n", 4, **settings)
        store.create_table("dropped", 1).write([1], [[1]])
        table.write(EDGE_KEYS, rows_of(EDGE_KEYS, 4))
        table.update(EDGE_KEYS, rows_of(EDGE_KEYS, 4))
        store.checkpoint()
        store.drop_table("dropped")
        table.delete([-1])
        table.lr = 0.25
        before = table.read([*EDGE_KEYS, 99], state=True, found=True)
    with opened(tmp_path / "a b/ü", create=False, **tier) as store:
        table = store.create_table("../t\n", 4, exist_ok=True, **settings)
        assert (store.tables(), len(table), table.lr, table.steps) == (["../t\n"], 11, 0.25, 1)
        after = table.read([*EDGE_KEYS, 99], state=True, found=True)
        assert all(map(np.array_equal, before, after))


def test_an_exception_that_leaves_a_with_block_saves_nothing(tmp_path):
    with recore.open(tmp_path) as store:
        store.create_table("t", 1).write([1], [[1]])
    with pytest.raises(ZeroDivisionError), recore.open(tmp_path) as store:
        store.table("t").write([2], [[2]])
        raise ZeroDivisionError
    with recore.open(tmp_path) as store:
        assert contents(store.table("t")) == {1: [1]}


def test_a_checkpoint_writes_only_what_changed(opened, tmp_path, rows_of):
    keys = np.arange(50_000)
    with opened(tmp_path) as store:
        table = store.create_table("t", 16)
        table.write(keys, rows_of(keys, 16))
        store.checkpoint(metadata={"step": 1})
        before = store.stats()["disk_bytes"]
        table.update(keys[::5000], np.ones((10, 16)))
        table.read(np.arange(10**6, 10**6 + 100_000))
        store.checkpoint(metadata={"step": 2})
        assert store.stats()["disk_bytes"] - before < 2500 * len(store.servers or [None])
    with opened(tmp_path) as store:
        assert [checkpoint.metadata for checkpoint in store.checkpoints()] == [{"step": 1}, {"step": 2}]
        assert len(store.table("t")) == 50_000


def test_a_checkpoint_holds_the_calls_before_it_and_none_after(tmp_path, tier):
    keys, ones = np.arange(3000), np.ones((3000, 8))
    with recore.open(tmp_path, **tier) as store:
        table = store.create_table("t", 8, recore.SGD(lr=1))
        table.update_async(keys, -ones)
        future = store.checkpoint(wait=False, name="one")
        table.update_async(keys, -ones)
        table.delete(keys[::2])
        assert future.result() == store.current_checkpoint() == store.checkpoints()[0]
    with recore.open(tmp_path, read_only=True, checkpoint="one") as store:
        assert (store.table("t").read(keys) == 1).all()


def test_writers_go_on_during_checkpoints_and_each_row_keeps_whole_steps(tmp_path, tier):
    """Adagrad's state counts a row's steps, and its values must be those of just that many."""
    store, done, errors = recore.open(tmp_path, keep=5, **tier), threading.Event(), []
    table = store.create_table("t", 8, recore.Adagrad(lr=1))

    def write(seed):
        rng, top = np.random.default_rng(seed), 200
        try:
            while not done.is_set():
                top = min(top + 20, 3000)
                table.update(rng.choice(top, 200, replace=False), np.ones((200, 8)))
        except recore.Error as cause:
            errors.append(cause)

    writers = [threading.Thread(target=write, args=[seed]) for seed in range(3)]
    for writer in writers:
        writer.start()
    for steps in range(50, 300, 50):
        while table.steps < steps and not errors:
            time.sleep(0.001)
        store.checkpoint()
    done.set()
    for writer in writers:
        writer.join()
    assert not errors
    for checkpoint in store.checkpoints():
        with recore.open(tmp_path, read_only=True, checkpoint=checkpoint) as saved:
            _, rows, state = next(saved.table("t").scan(3000, state=True))
            counts = state[:, 0].astype(int)
            assert (state == counts[:, None]).all() and counts.sum() == 200 * saved.table("t").steps
            after = np.cumsum(
                -1 / np.sqrt(np.arange(1, counts.max() + 1, dtype=np.float32)), dtype=np.float32
            )
            assert (rows == after[counts - 1, None]).all()
    store.close()


def test_the_newest_and_the_named_are_kept(opened, tmp_path):
    def kept(store):
        return [(checkpoint.id, checkpoint.name) for checkpoint in store.checkpoints()]

    with opened(tmp_path, keep=3) as store:
        table = store.create_table("t", 1)
        for number in range(1, 8):
            table.write([0], [[number]])
            store.checkpoint(name={1: "first", 2: "best", 3: "best"}.get(number))
        assert kept(store) == [(1, "first"), (3, "best"), (5, None), (6, None), (7, None)]
        store.drop_checkpoint("first")
        with pytest.raises(ValueError, match="opens at"):
            store.drop_checkpoint(7)
        with pytest.raises(KeyError, match=re.escape('[3 ("best"), 5, 6, 7]')):
            store.rollback("first")
    with opened(tmp_path) as store:
        store.checkpoint()
        assert kept(store) == [(3, "best"), (6, None), (7, None), (8, None)]
        assert len(segments(tmp_path)) == 3
    with opened(tmp_path, keep=1) as store:
        assert kept(store) == [(3, "best"), (8, None)]


def test_rolling_back_and_forward(tmp_path, tier):
    store = recore.open(tmp_path, **tier)
    table = store.create_table("t", 1)
    table.write([1, 2], [[1], [2]])
    old = store.checkpoint()
    table.delete([1])
    later = store.create_table("later", 1)
    new = store.checkpoint()
    table.write([2, 3], [[9], [9]])
    store.rollback(old)
    assert (contents(table), store.tables()) == ({1: [1], 2: [2]}, ["t"])
    with pytest.raises(recore.NotFoundError):
        later.read([1])
    store.close(save=False)
    with recore.open(tmp_path, **tier) as store:
        assert store.current_checkpoint() == old
    with recore.open(tmp_path, checkpoint=new.id, **tier) as store:
        assert store.tables() == ["later", "t"]
    with recore.open(tmp_path, **tier) as store:
        assert store.current_checkpoint() == old, "only looking at a checkpoint rolled the store back"
        store.rollback(new)
    with recore.open(tmp_path, **tier) as store:
        assert (contents(store.table("t")), store.tables()) == ({2: [2]}, ["later", "t"])


def four_checkpoints(path):
    with recore.open(path, keep=5) as store:
        for value in range(4):
            store.create_table("t", 1, exist_ok=True).write([value, 9], [[value], [value]])
            store.checkpoint()


@pytest.mark.parametrize(
    "look",
    [
        recore.Store.flush,
        recore.Store.compact,
        lambda it: it.drop_checkpoint(2),
        lambda it: it.table("t").delete([99]),
        lambda it: setattr(it.table("t"), "lr", 0.5),
    ],
)
@pytest.mark.parametrize("save", [False, True])
def test_opening_at_an_old_checkpoint_leaves_the_head(tmp_path, look, save):
    four_checkpoints(tmp_path)
    look(store := recore.open(tmp_path, checkpoint=1, keep=10))
    store.close(save=save)
    with recore.open(tmp_path) as store:
        assert (store.current_checkpoint().id, store.table("t").read([9]).tolist()) == (4, [[3]])
        store.checkpoint()
        assert {it.id for it in store.checkpoints()} >= {1, 3, 4, 5}


def test_a_smaller_keep_spares_the_checkpoint_that_is_opened(tmp_path):
    four_checkpoints(tmp_path)
    with recore.open(tmp_path, checkpoint=1, keep=1) as store:
        assert [it.id for it in store.checkpoints()] == [1, 4]


def test_training_on_from_an_old_checkpoint_deletes_no_later_one(tmp_path):
    four_checkpoints(tmp_path)
    with recore.open(tmp_path, checkpoint=1) as store:
        store.table("t").write([7], [[7]])
    with recore.open(tmp_path) as store:
        assert [it.id for it in store.checkpoints()] == [1, 2, 3, 4, 5]
        assert contents(store.table("t")) == {0: [0], 7: [7], 9: [0]}


def test_a_reader_follows_a_store_that_is_made_anew(tmp_path, tier):
    four_checkpoints(tmp_path / "s")
    reader = recore.open(tmp_path / "s", read_only=True, follow=0, **tier)
    table = reader.table("t")
    shutil.rmtree(tmp_path / "s")
    with recore.open(tmp_path / "s") as store:
        assert not reader.refresh() and len(table) == 5
        store.create_table("t", 1).write([1], [[8]])
    assert reader.refresh() and contents(table) == {1: [8]}


def test_a_readers_table_follows_its_name(tmp_path, tier):
    with recore.open(tmp_path) as store:

        def replace(*settings, **more):
            store.tables() and store.drop_table("t")
            settings and store.create_table("t", *settings, **more).write([1], np.full((1, settings[0]), 3))
            store.checkpoint()

        replace(1)
        reader = recore.open(tmp_path, read_only=True, follow=0, **tier)
        table = reader.table("t")
        replace(1, recore.Adam(), dtype="f16")
        assert reader.refresh() and [it.tolist() for it in table.read([1], state=True)] == [[[3]], [[0, 0]]]
        replace()
        with pytest.raises(recore.NotFoundError, match="was dropped"):
            reader.refresh() and table.read([1])
        replace(1)
        assert reader.refresh() and contents(table) == {1: [3]}
        replace(2)
        with pytest.raises(recore.NotFoundError, match="get that from the store"):
            reader.refresh() and table.read([1])
        assert contents(reader.table("t")) == {1: [3, 3]}


def test_a_copy_stands_alone(opened, tmp_path, rows_of):
    keys = np.arange(1000)
    with opened(tmp_path / "store") as store:
        table = store.create_table("t", 8, admit_after=2)
        table.write(keys, rows_of(keys, 8))
        store.checkpoint()
        table.delete(keys[100:])
        table.update([5000], np.ones((1, 8)))
        wanted = store.checkpoint(name="small", metadata=[1, "ü"])
        table.clear()
        store.checkpoint()
        store.copy_checkpoint(tmp_path / "copy", "small")
        with pytest.raises(recore.AlreadyExistsError):
            store.copy_checkpoint(store.path)
    shutil.rmtree(tmp_path / "store")
    with recore.open(tmp_path / "copy") as copy:
        [only], table = copy.checkpoints(), copy.table("t")
        assert (only, only.name, only.metadata) == (wanted, "small", [1, "ü"])
        assert len(table) == 100 and (table.read(keys[:100]) == rows_of(keys[:100], 8)).all()
        assert copy.stats()["disk_bytes"] < 100 * 44 + 1500
        table.update([5000], np.ones((1, 8)))
        assert 5000 in table


def test_one_writer_at_a_time(tmp_path, python):
    with recore.open(tmp_path) as store:
        with pytest.raises(recore.LockedError, match="another writer"):
            recore.open(tmp_path)
        assert "LockedError" in python(f"import recore; recore.open({str(tmp_path)!r})").stderr
        shutil.copytree(tmp_path, tmp_path / "backup")  # It opens and closes the lock's file.
        assert "LockedError" in python(f"import recore; recore.open({str(tmp_path)!r})").stderr
        for _ in range(2):
            (tmp_path / "lock").unlink()
            assert "LockedError" in python(f"import recore; recore.open({str(tmp_path)!r})").stderr
            store.checkpoint()
    recore.open(tmp_path).close()


def test_a_forked_child_neither_holds_the_lock_nor_harms_the_files(tmp_path, python):
    result = python(
        f"""
import os, sys, time, recore
store = recore.open({str(tmp_path)!r})
store.create_table("t", 1).write([1], [[1]])
store.checkpoint()
store.table("t").write([2], [[2]])
if (parent := os.getpid()) and os.fork():
    os._exit(0)
try:
    store.close()
except recore.ForkedError:
    while os.getppid() == parent:
        time.sleep(0.01)
    print(len(recore.open({str(tmp_path)!r}).table("t")))
""",
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )  # Python 3.12 warns of a fork beside threads.
    assert (result.stdout.strip(), result.stderr) == ("1", "")


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (FileNotFoundError, "no store at", {"create": False}),
        (FileNotFoundError, "no store at", {"read_only": True}),
        (FileNotFoundError, "no store at", {"checkpoint": 1}),
        (ValueError, "needs a `memory`", {"index": "ssd"}),
        (ValueError, "keep", {"keep": 0}),
        (ValueError, "follow", {"follow": 1}),
        (ValueError, "follow", {"follow": -1, "read_only": True}),
    ],
)
def test_a_refused_open_makes_nothing(tmp_path, error, words, options):
    with pytest.raises(error, match=words):
        recore.open(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_bad_paths_and_labels(tmp_path, store):
    (tmp_path / "file").touch()
    with pytest.raises(recore.DamagedError, match="is no frozen file"):
        recore.open(tmp_path / "file")
    with pytest.raises(recore.DiskError, match="Not a directory"):
        recore.open(tmp_path / "file/store")
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/catalog")
    with pytest.raises(recore.DiskError, match="not a regular file"):
        recore.open(tmp_path / "pipe")
    with pytest.raises(ValueError, match="with a path"):
        store.checkpoint()
    with recore.open(tmp_path / "store") as stored:
        for label in [{"name": ""}, {"name": "12"}, {"metadata": "x" * 70_000}, {"metadata": {1j: object()}}]:
            with pytest.raises(recore.InvalidArgumentError):
                stored.checkpoint(**label)
        assert stored.checkpoints() == []
        assert stored.checkpoint(metadata={"z": 10**30, "a": np.int64(2)}).metadata == {"z": 10**30, "a": 2}


def test_a_reader_cannot_change_anything(tmp_path):
    with recore.open(tmp_path) as store:
        store.create_table("t", 1).write([1], [[1]])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with recore.open(tmp_path, read_only=True) as store:
        table, row = store.create_table("t", 1, exist_ok=True), ([1], [[1]])
        calls = [store.checkpoint, store.compact, table.step, table.clear, lambda: table.delete([1])]
        calls += [
            lambda call=call: call(*row) for call in (table.write, table.update_async, table.accumulate)
        ]
        for call in [*calls, lambda: store.create_table("u", 1), lambda: store.drop_table("t")]:
            with pytest.raises(recore.ReadOnlyError):
                call()
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("fault", ["missing", "cut short", "from another store"])
@pytest.mark.parametrize("kind", ["segment", "manifest"])
def test_a_follower_sees_deletions_and_refuses_a_broken_chain(tmp_path, tier, kind, fault):
    def history(path, after_each):
        with recore.open(path) as store:
            table = store.create_table("t", 1)
            changes = [
                lambda: table.write([1, 2, 3], [[1], [2], [3]]),
                lambda: table.delete([2]),
                lambda: table.write([3], [[0]]),
                lambda: (table.delete([1]), table.write([1], [[5]])),
                lambda: table.write([4], [[path.name == "ours"]]),
            ]
            for number, change in enumerate(changes):
                change()
                store.checkpoint()
                after_each(number)

    recore.open(tmp_path / "ours").close()
    follower = recore.open(tmp_path / "ours", read_only=True, follow=0, **tier)
    history(tmp_path / "ours", lambda number: number < 4 and follower.refresh())
    history(tmp_path / "other", lambda _: None)
    newest = max((tmp_path / "ours").glob(f"*.{kind}"))
    whole = newest.read_bytes()
    newest.unlink()
    if fault != "missing":
        newest.write_bytes(
            whole[:-1] if fault == "cut short" else max((tmp_path / "other").glob(f"*.{kind}")).read_bytes()
        )

    for call in (follower.refresh, lambda: recore.open(tmp_path / "ours")):
        with pytest.raises(recore.DamagedError, match=f"{newest.name} .*{fault}"):
            call()
    assert contents(follower.table("t")) == {1: [5], 3: [0]}
    newest.write_bytes(whole)
    assert follower.refresh() and not follower.refresh()
    assert contents(follower.table("t")) == {1: [5], 3: [0], 4: [1]}


def test_a_follower_switches_all_tables_at_once_while_another_process_trains(tmp_path, tier, spawn):
    trainer = spawn(f"""
import numpy as np, recore
store, keys = recore.open({str(tmp_path)!r}, keep=1), np.arange(2000)
tables = [store.create_table(name, 16) for name in "ab"]
for number in range(1, 10**9):
    for table in tables:
        table.write(keys, np.full((2000, 16), number))
        table.delete([number % 2000])
    store.checkpoint()
    print(flush=True)
""")
    trainer.stdout.readline()
    with recore.open(tmp_path, read_only=True, follow=0.005, **tier) as store:
        seen, keys = set(), np.arange(2000)
        while len(seen) < 15:
            call = recore.Call()
            rows = [call.read(store.table(name), keys) for name in "ab"]
            call.run()
            number = int(rows[0].max())
            assert number >= max(seen, default=0)
            assert all((table == np.where(keys == number % 2000, 0, number)[:, None]).all() for table in rows)
            seen.add(number)
        assert store.stats()["background_error"] is None


def test_a_reader_keeps_the_files_of_its_checkpoint(tmp_path):
    with recore.open(tmp_path, keep=1) as store:
        table = store.create_table("t", 64)
        table.write(range(100), np.ones((100, 64)))
        first, files = store.checkpoint(), segments(tmp_path)
        with recore.open(tmp_path, read_only=True, checkpoint=first, memory=1) as reader:
            table.write(range(100), np.zeros((100, 64)))
            store.checkpoint()
            assert first not in store.checkpoints() and files < segments(tmp_path)
            assert (reader.table("t").read(range(100)) == 1).all()
        store.checkpoint()
        assert not files & segments(tmp_path)


def test_a_full_disk_is_an_error_and_the_store_can_go_on(tmp_path, python):
    result = python(f"""
import resource, numpy as np, recore
store = recore.open({str(tmp_path)!r})
table = store.create_table("t", 64)
table.write([1], np.ones((1, 64)))
store.checkpoint()
table.write(range(1000), np.full((1000, 64), 2))
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
for call in (store.checkpoint, store.close):
    try:
        call()
    except recore.DiskError as cause:
        print("segment" in str(cause), len(recore.open(store.path, read_only=True).table("t")))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
store.close()
print(recore.open(store.path).table("t").read(range(1000)).min())
""")
    assert result.stdout.split() == ["True", "1", "True", "1", "2.0"], result.stderr


def test_the_checkpoints_rolled_back_from_go_first(tmp_path):
    with recore.open(tmp_path) as store:
        good, _ = store.checkpoint(), store.checkpoint()
        store.rollback(good)
        new = store.checkpoint()
        assert store.checkpoints() == [good, new]
    with recore.open(tmp_path, checkpoint=good) as store:
        newer = store.checkpoint()
        assert store.checkpoints() == [good, new, newer]


def test_a_rollback_deletes_nothing_that_keep_has_room_for(opened, tmp_path):
    with opened(tmp_path, keep=5) as store:
        first, *_ = [store.checkpoint() for _ in range(4)]
        store.rollback(first)
        kept = [[it.id for it in (store.checkpoint(), *store.checkpoints())[1:]] for _ in range(3)]
        assert kept == [[1, 2, 3, 4, 5], [1, 3, 4, 5, 6], [1, 4, 5, 6, 7]]


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_writer_never_touches_a_store_that_takes_its_path(tmp_path, is_moved):
    old = recore.open(tmp_path / "store")
    old.create_table("old", 1).write([1], [[1]])
    (tmp_path / "store").rename(tmp_path / "moved") if is_moved else shutil.rmtree(tmp_path / "store")
    with recore.open(tmp_path / "store") as new:
        new.create_table("new", 1).write([2], [[2]])
    if is_moved:
        old.close()
        assert recore.open(tmp_path / "moved", read_only=True).tables() == ["old"]
    else:
        with pytest.raises(recore.DiskError):
            old.close()
        old.close(save=False)
    assert contents(recore.open(tmp_path / "store", read_only=True).table("new")) == {2: [2]}


def test_a_pinned_reader_follows_again_after_a_refresh(tmp_path):
    with recore.open(tmp_path, keep=3) as store:
        first, _ = store.checkpoint(), store.checkpoint()
        with recore.open(tmp_path, read_only=True, checkpoint=first, follow=0.001) as reader:
            time.sleep(0.05)
            assert reader.current_checkpoint() == first and reader.refresh()
            third = store.checkpoint()
            while reader.current_checkpoint() != third:
                time.sleep(0.001)


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 20)])
def test_a_checkpoint_saves_anew_what_was_in_files_that_have_gone(tmp_path, harm):
    with recore.open(tmp_path) as store:
        table = store.create_table("t", 1, recore.SGD(lr=1), admit_after=2)
        table.update([1, 1, 2, 2, 3, 3, 4, 5], -np.ones((8, 1)))
        store.checkpoint()
        for segment in segments(tmp_path):
            harm(segment)
        store.checkpoint()
    with recore.open(tmp_path) as store:
        store.table("t").update([4], [[-1]])
        assert contents(store.table("t")) == {1: [2], 2: [2], 3: [2], 4: [1]}


@pytest.mark.parametrize("name", ["lock", "reserve", "catalog.new", "catalog", "00000001.segment"])
def test_a_new_store_overwrites_no_file_of_the_users(tmp_path, name):
    (tmp_path / name).write_text("notes")
    with pytest.raises(recore.Error, match="catalog" if name.endswith("segment") else name):
        recore.open(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "notes"}


def test_a_missing_checkpoint_is_not_a_missing_store(tmp_path):
    with recore.open(tmp_path) as store:
        store.checkpoint()
    with pytest.raises(recore.NotFoundError) as raised:
        recore.open(tmp_path, checkpoint="there is no store")
    assert not isinstance(raised.value, recore.NoStoreError)
