"""RecStore's `single_node_exchange`, between real ranks."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from recstore import single_node_exchange as exchange

WIDTH = 3


def ids_of(rank):
    """The last rank asks for nothing."""
    return torch.arange([7, 2, 0][rank]) * 5 + rank


def rows_of(ids):
    return ids[:, None] + torch.arange(WIDTH) / 4


def look_up(rank, collective, path):
    dist.init_process_group("gloo", path.as_uri(), rank=rank, world_size=3)
    job = {"world_size": 3, "backend": SimpleNamespace(**{collective: getattr(dist, collective)})}
    ids = ids_of(rank)
    columns = ids % 3, torch.full_like(ids, rank), torch.arange(len(ids)), ids
    asked = exchange.exchange_lookup_ids(exchange.LookupIdsPayload(rank, *columns), **job)
    sources, positions, own = (
        torch.cat([getattr(it, name)[it.destination_ranks == rank] for it in asked])
        for name in ("source_ranks", "row_positions", "fused_ids")
    )
    answer = exchange.LookupEmbeddingResponsePayload(rank, sources, positions, rows_of(own))
    answers = exchange.exchange_lookup_embedding_responses(answer, **job)
    rows = exchange.reassemble_lookup_embedding_responses(answers, requestor_rank=rank, total_rows=len(ids))
    gradients = -rows_of(ids) if len(ids) else torch.empty(0, 0)
    sent = exchange.exchange_sparse_grads(exchange.SparseGradPayload(rank, *columns, gradients), **job)
    if collective != "all_gather_object":
        uneven = exchange.SparseGradPayload(rank, *columns, torch.ones(len(ids), rank + 1))
        with pytest.raises(ValueError, match="same embedding dimension"):
            exchange.exchange_sparse_grads(uneven, **job)
    if collective == "all_to_all_single":
        with pytest.raises(ValueError, match="a rank outside 0 to 2"):
            exchange.exchange_lookup_ids(
                exchange.LookupIdsPayload(rank, columns[0] + rank * 3, *columns[1:]), **job
            )
    return rows.tolist(), [it.grads[it.destination_ranks == rank].tolist() for it in sent]


@pytest.mark.parametrize("collective", ["all_to_all_single", "all_gather", "all_gather_object"])
def test_rows_and_gradients_reach_their_ranks(ranks, collective, tmp_path):
    for rank, (rows, gradients) in enumerate(ranks(look_up, collective, tmp_path / "group", size=3)):
        assert rows == rows_of(ids_of(rank)).tolist()
        assert gradients == [(-rows_of(ids[ids % 3 == rank])).tolist() for ids in map(ids_of, range(3))]


@pytest.mark.parametrize(
    ("positions", "words"),
    [([0, 0], "duplicate"), ([1], "missing"), ([0, 2], "2 is out of"), ([], "no response")],
)
def test_responses_must_cover_each_position_once(positions, words):
    at = torch.tensor(positions, dtype=torch.int64)
    response = exchange.LookupEmbeddingResponsePayload(0, at * 0, at, rows_of(at))
    with pytest.raises(ValueError, match=words):
        exchange.reassemble_lookup_embedding_responses([response], requestor_rank=0, total_rows=2)


def test_a_payload_checks_its_columns():
    ids = torch.arange(2)
    for last, words in [
        (ids.int(), "fused_ids must be a 1-D tensor of torch.int64"),
        (ids[:1], "leading dim"),
    ]:
        with pytest.raises(ValueError, match=words):
            exchange.LookupIdsPayload(0, ids, ids, ids, last)
