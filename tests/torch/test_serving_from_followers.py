"""A model that was written for training serves from a follower."""

import pytest
import recore
import recore.torch
import torch

IDS = torch.tensor([[1, 2], [3, 2**40]])


def model(store):
    bags = recore.torch.EmbeddingBag(1000, 8, mode="sum", store=store, name="item")
    return torch.nn.Sequential(bags, torch.nn.Linear(8, 1))


@pytest.mark.parametrize("by_reference", [False, True])
def test_it_loads_the_dense_weights_and_keeps_the_latest_rows(tmp_path, by_reference):
    with recore.serve(path=tmp_path) as server, recore.connect(server.address) as store:
        trained = model(store)
        saved = recore.torch.state_dict(trained, "saved") if by_reference else trained.state_dict()
        optimizer = torch.optim.Adam(trained[0].parameters(), lr=0.1)
        trained(IDS).square().sum().backward()
        optimizer.step()
        with recore.follow(server.address) as follower, torch.no_grad():
            served = model(follower).eval()
            served.load_state_dict(saved)
            torch.testing.assert_close(served(IDS + 1), trained(IDS + 1))
