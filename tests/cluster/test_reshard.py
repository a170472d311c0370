"""Directories move between shard counts, and between servers and embedded stores."""

import signal
from hashlib import sha256

import numpy as np
import pytest
import recore
from shards import KEYS, ONES, command, contents, count, counted, counter, hasty_counter


def directories(parent, count):
    return [parent / f"{shard} of {count}" for shard in range(count)]


def files(paths):
    return {file: sha256(file.read_bytes()).hexdigest() for path in paths for file in path.iterdir()}


def opened(serve, paths):
    return recore.open(paths[0]) if len(paths) == 1 else serve(paths).connect()


def test_rows_saved_on_four_shards_open_on_any_number(serve, tmp_path, rows_of):
    cluster, keys = serve(4, saves=True), np.arange(10_007) * 0x10001 - 5000
    store, rows = cluster.connect(), rows_of(keys, 6)
    table = store.create_table("t", 6, recore.Adam(), dtype="bf16")
    table.write(keys, rows, np.hstack([rows, rows]))
    table.update(keys, rows)
    saved, before = store.checkpoint(name="best", metadata={"step": 1}), contents(store)
    table.update(keys, rows[::-1])
    store.checkpoint()
    for shards in (1, 3, 8):
        paths = directories(tmp_path, shards)
        assert recore.reshard(cluster.paths[::-1], paths, "best") == saved
        with opened(serve, paths) as dealt:
            assert (dealt.checkpoints(), contents(dealt)) == (store.checkpoints(), before)
            dealt.table("t").update(keys, rows[::-1])
            assert contents(dealt) == contents(store) and dealt.checkpoint().id > saved.id


def test_ages_and_admission_counts_go_through_every_move(serve, store, tmp_path):
    def train(store, seed):
        rng = np.random.default_rng(seed)
        for name in "ab":
            settings = {"ttl_steps": 12, "admit_after": 3, "admit_keys": 1 if name == "a" else 10_000}
            table = store.create_table(name, 2, recore.Adagrad(), exist_ok=True, **settings)
            for _ in range(7):
                table.update(rng.integers(20_000, size=3000), rng.normal(size=(3000, 2)))
        return contents(store)

    with recore.open(*(paths := directories(tmp_path, 1))) as first:
        assert train(first, 0) == train(store, 0)
    for shards in (3, 2, 5):
        recore.reshard(paths, paths := directories(tmp_path, shards))
        cluster = serve(paths)
        assert train(cluster.connect(), shards) == train(store, shards)
        cluster.stop()
    cluster.start()
    (remote := cluster.connect()).checkpoint()
    remote.copy_checkpoint(tmp_path / "copy")
    with recore.open(tmp_path / "copy") as last:
        assert train(last, 9) == train(store, 9)


def test_checkpoints_keep_their_names_and_metadata_and_share_their_rows(serve, tmp_path):
    cluster = serve(2, saves=True)
    table, saved = counter(store := cluster.connect()), []
    count(table)
    for step, name in enumerate(["best", None, None]):
        table.delete(KEYS[step : step + 1])
        saved.append((store.checkpoint(name=name, metadata={"step": step}), contents(store)))
    table.delete(KEYS[3:4])
    cluster.stop()
    recore.reshard(cluster.paths, [tmp_path / "a", tmp_path / "b", tmp_path / "c"])
    head = recore.reshard([tmp_path / "a", tmp_path / "b", tmp_path / "c"], tmp_path / "whole")
    with recore.open(tmp_path / "whole", read_only=True) as whole:
        assert [vars(it) for it in whole.checkpoints()] == [*(vars(it) for it, _ in saved), vars(head)]
        assert len(whole.table("t")) == len(KEYS) - 4
        records = sum(it.stat().st_size for it in (tmp_path / "whole").glob("*.segment"))
        assert records == (len(KEYS) - 1) * (12 + 4 * ONES.shape[1])
        for checkpoint, expected in saved:
            whole.rollback(checkpoint)
            assert contents(whole) == expected


def test_max_rows_holds_after_a_move(serve, tmp_path):
    with recore.open(tmp_path / "one") as store:
        count(counter(store, max_rows=90))
    recore.reshard(tmp_path / "one", paths := directories(tmp_path, 3))
    table = serve(paths).connect().table("t")
    table.update(KEYS + 1000, ONES)
    assert len(table) == 90 and not table.contains(KEYS).any()


@pytest.mark.parametrize(("end", "wanted"), [("stop", 2), ("kill", 1)])
def test_the_default_is_what_the_servers_saved_or_else_the_head(serve, tmp_path, end, wanted):
    cluster = serve(2, "--no-log", saves=True)
    count(table := counter(cluster.connect()))
    table.store.checkpoint()
    count(table)
    cluster[0].stop()
    getattr(cluster[1], end)()
    before = files(cluster.paths)
    done = command("reshard", *cluster.paths, "--to", tmp_path / "new")
    assert done.returncode == 0, done.stderr
    with recore.open(tmp_path / "new") as store:
        assert counted(store.table("t")) == wanted
        assert [it.name for it in store.checkpoints()] == [None, None if end == "stop" else "stopped-2"]
    assert files(cluster.paths) == before


def test_servers_that_were_stopped_amid_a_call_are_not_dealt_as_if_whole(serve, tmp_path):
    cluster = serve(2, saves=True)
    count(table := counter(cluster.connect()))
    table.store.checkpoint()
    hasty = hasty_counter(cluster)
    cluster[1].freeze()
    with pytest.raises(recore.IncompleteError):
        count(hasty)
    cluster[1].kill()
    cluster[0].stop()
    with pytest.raises(recore.IncompleteError, match="name a checkpoint"):
        recore.reshard(cluster.paths, tmp_path / "new")
    recore.reshard(cluster.paths, tmp_path / "new", 1)
    with recore.open(tmp_path / "new") as store:
        assert counted(store.table("t")) == 1


def test_wrong_directories_are_refused_and_nothing_is_made(serve, tmp_path):
    # With no log, a server that is idle writes nothing.
    cluster, other, unsaved = (serve(2, "--no-log", saves=True) for _ in range(3))
    for each in (cluster, other):
        count(counter(store := each.connect()))
        store.checkpoint()
    counter(unsaved.connect())
    recore.open(tmp_path / "taken").close()
    (a, b), new, before = cluster.paths, tmp_path / "new", files([*cluster.paths, tmp_path / "taken"])
    for error, words, arguments in [
        (ValueError, "shard 0 of 2", ([a], new)),
        (ValueError, "each of its store's directories once", ([a, a], new)),
        (ValueError, "each of its store's directories once", ([a, b, b], new)),
        (ValueError, "two stores", ([a, other.paths[1]], new)),
        (ValueError, "two stores", ([a, tmp_path / "taken"], new)),
        (ValueError, "no directory", ([], new)),
        (ValueError, "1 to 1024 shards", ([a, b], [])),
        (KeyError, "no store at", ([a, tmp_path / "missing"], new)),
        (KeyError, "no checkpoint", ([a, b], new, "best")),
        (KeyError, "no checkpoint yet", (unsaved.paths, new)),
        (recore.AlreadyExistsError, "taken", ([a, b], [tmp_path / "taken", new])),
        (recore.AlreadyExistsError, "taken", ([a, b], [new, tmp_path / "taken"])),
        (recore.Error, a.name, ([a, b], [a, b])),
        (recore.Error, "new", ([a, b], [new, new])),
    ]:
        with pytest.raises(error, match=words):
            recore.reshard(*arguments)
        assert not (new / "catalog").exists()
    assert files([a, b, tmp_path / "taken"]) == before
    recore.reshard([a, b], new)
    with recore.open(new) as store:
        assert counted(store.table("t")) == 1


def test_a_damaged_source_makes_no_store(serve, tmp_path):
    cluster = serve(2, saves=True)
    count(counter(cluster.connect()))
    cluster.stop()
    [segment] = cluster.paths[1].glob("*.segment")
    segment.write_bytes(bytes(segment.stat().st_size))
    with pytest.raises(recore.DamagedError, match=segment.name):
        recore.reshard(cluster.paths, targets := directories(tmp_path, 2))
    assert not any((target / "catalog").exists() for target in targets)


@pytest.mark.parametrize("read_only", [False, True])
def test_a_shards_directory_does_not_open_embedded(serve, read_only):
    cluster = serve(2, saves=True)
    count(counter(store := cluster.connect()))
    store.checkpoint()
    cluster.stop()
    before = files(cluster.paths)
    with pytest.raises(recore.InvalidArgumentError, match=r"shard 1 of 2.*reshard"):
        recore.open(cluster.paths[1], read_only=read_only)
    assert files(cluster.paths) == before


def test_an_embedded_store_is_served_as_it_is_and_opens_again(serve, tmp_path):
    with recore.open(path := tmp_path / "store") as store:
        count(counter(store))
    cluster = serve([path])
    with pytest.raises(recore.InvalidArgumentError, match="shard 0 of 1"):
        cluster.connect(cluster.addresses + serve(1).addresses)
    count(cluster.connect().table("t"))
    with pytest.raises(recore.LockedError):
        recore.open(path)
    cluster.stop()
    with recore.open(path) as store:
        count(store.table("t"))
    cluster.start()
    assert counted(cluster.connect().table("t")) == 3


def test_a_lone_servers_crash_is_mended_by_opening_its_directory(serve):
    cluster = serve(1, "--no-log", saves=True)
    count(table := counter(cluster.connect()))
    table.store.checkpoint()
    count(table)
    cluster[0].kill()
    with recore.open(*cluster.paths) as store:
        count(store.table("t"))
        count(store.table("t"))
    cluster.start()
    with pytest.raises(recore.LostUpdatesError):
        count(table)
    assert counted(cluster.connect(recover=True).table("t")) == 3


def test_a_directory_of_shards_or_an_address_is_not_taken_for_a_new_store(serve, tmp_path):
    (tmp_path / "current").symlink_to("set")
    serve([tmp_path / "set/0", tmp_path / "set/1"]).connect()
    for path in (tmp_path, tmp_path / "current"):
        for use in (recore.open, lambda path: recore.reshard(path, tmp_path / "new")):
            with pytest.raises(ValueError, match=r"in shards, .*current/\*"):
                use(path)
        assert not (path / "catalog").exists()
    with pytest.raises(ValueError, match="looks like an address"):
        recore.open("localhost:7411")


def test_a_hang_up_saves_the_shard(serve):
    [server] = cluster = serve(1, saves=True, under=["env", "--default-signal=HUP"])
    cluster.connect().create_table("t", 1).write([1], [[2]])
    server.process.send_signal(signal.SIGHUP)
    assert server.process.wait() == 0
    with recore.open(server.path) as store:
        assert store.table("t").read([1]) == 2
