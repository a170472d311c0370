"""The `recore` command, between a store and `torch.nn.Embedding`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import recore
import recore.torch
import torch
from safetensors.torch import load_file, save_file


def run(directory, line):
    command = [Path(sys.executable).with_name("recore"), *line.split()]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_an_embedding_makes_the_round_trip(tmp_path, dtype):
    model = torch.nn.ModuleDict({"item": torch.nn.Embedding(300, 8), "top": torch.nn.Linear(8, 1)}).to(dtype)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert '"item.weight" [300, 8]' in run(tmp_path, "import s t model.safetensors").stderr
    run(tmp_path, "import s t model.safetensors --tensor item.weight").check_returncode()
    keys = torch.arange(300)
    expected = model["item"](keys).float()
    with recore.open(tmp_path / "s", read_only=True) as store:
        assert torch.equal(torch.from_numpy(store.table("t").read(keys.numpy())), expected)

    run(tmp_path, "export s t out.safetensors --dense").check_returncode()
    again = torch.nn.Embedding(300, 8)
    again.load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert torch.equal(again(keys), expected)


def test_an_imported_matrix_follows_a_stock_optimizer(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((3, 1), np.float32))
    for line in ("import s t rows.npy", "export s t out.safetensors", "import s again out.safetensors"):
        run(tmp_path, line).check_returncode()
    with recore.open(tmp_path / "s") as store:
        for name in ("t", "again"):
            layer = recore.torch.Embedding(store.table(name))
            layer(torch.tensor([1])).backward()
            torch.optim.SGD(layer.parameters(), 0.25).step()
            assert layer(torch.tensor([1])).item() == 0.75


def test_a_recore_modules_state_dict_is_imported_whole(tmp_path, store):
    table = store.create_table("t", 2, recore.Adam(lr=0.5), recore.Normal())
    table.update([7, -1], [[1.0, 2.0], [3.0, 4.0]])
    save_file(torch.nn.ModuleDict({"item": recore.torch.Embedding(table)}).state_dict(), tmp_path / "model")
    run(tmp_path, "import s new model --tensor item.rows").check_returncode()
    with recore.open(tmp_path / "s", read_only=True) as imported:
        new = imported.table("new")
        assert (len(new), new.steps, new.optimizer, new.init) == (2, 1, table.optimizer, table.init)
        np.testing.assert_equal(new.read([7, -1], state=True), table.read([7, -1], state=True))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pt_file_of_one_matrix_is_imported(tmp_path, is_zip):
    torch.save(torch.ones(2, 2), tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    assert run(tmp_path, "import s t model.pt").returncode == 0
    with recore.open(tmp_path / "s") as store:
        assert store.table("t").read([0, 1]).tolist() == [[1, 1]] * 2
