"""Trains a two-tower model to rank the item that each user picks next, and prints its hit rate."""

import argparse
import sys
from pathlib import Path

import recore.torch
import torch
from torch import Tensor, nn

from . import ratings

WIDTH, BATCH, TOP = 32, 512, 10

#: The most users that the hit rate is measured on, and the most scores that are held at once.
_TESTED, _SCORES = 10_000, 1 << 24


class Tower(nn.Module):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.embedding = recore.torch.Embedding.from_pretrained(rows, freeze=False, sparse=True)
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        return self.gain * nn.functional.normalize(self.embedding(ids), dim=-1)


def train(users: Tower, items: Tower, pairs: Tensor, steps: int, log_every: int) -> None:
    """Each user's item must beat the others in the batch, allowing for how often they are drawn."""
    optimizers = [
        torch.optim.SparseAdam([users.embedding.weight, items.embedding.weight], lr=0.02),
        torch.optim.Adam([users.gain, items.gain], lr=0.01),
    ]
    log_counts, draws = pairs[:, 1].bincount().log(), torch.Generator().manual_seed(1)
    for step in range(1, steps + 1):
        user, item = pairs[torch.randint(len(pairs), (BATCH,), generator=draws)].T
        scores = users(user) @ items(item).T - log_counts[item]
        loss = nn.functional.cross_entropy(scores, torch.arange(BATCH))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % log_every == 0:
            print(f"step {step}: loss {loss.item():.6f}")


def hit_rate(users: Tensor, items: Tensor, data: ratings.Split) -> float:
    """How often a user's held-out item is among the top scores of those that they have not had."""
    tested = data.test[:: 1 + (len(data.test) - 1) // _TESTED]
    seen, hits = data.train[torch.isin(data.train[:, 0], tested[:, 0])], 0
    for user, item in (part.T.contiguous() for part in tested.split(1 + _SCORES // len(items))):
        scores = users[user] @ items.T
        wanted = scores.gather(1, item[:, None])
        theirs = seen[torch.isin(seen[:, 0], user)]
        scores[torch.searchsorted(user, theirs[:, 0].contiguous()), theirs[:, 1]] = -torch.inf
        scores.scatter_(1, item[:, None], -torch.inf)
        hits += int(((scores >= wanted).sum(1) < TOP).sum())
    return hits / len(tested)


def main() -> None:
    parser = argparse.ArgumentParser("two_tower", description=__doc__)
    parser.add_argument("ratings", nargs="?", type=Path, help="user, item, and perhaps rating and time")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--log-every", type=int, default=200, metavar="STEPS")
    given = parser.parse_args()
    if given.steps < 0 or given.log_every < 1:
        parser.error("--steps must be at least 0, and --log-every at least 1")
    try:
        data = ratings.split(ratings.read(given.ratings) if given.ratings else ratings.generate())
    except (OSError, ValueError) as error:
        sys.exit(f"two_tower: {error}")
    print(f"{data.users} users, {data.items} items, {len(data.train)} ratings and {len(data.test)} held out")

    torch.manual_seed(0)
    users, items = map(Tower, (0.1 * torch.randn(data.users + data.items, WIDTH)).split(data[:2]))
    train(users, items, data.train, given.steps, given.log_every)
    with torch.no_grad():
        learned = hit_rate(users(torch.arange(data.users)), items(torch.arange(data.items)), data)
    counts = data.train[:, 1].bincount(minlength=data.items).float()
    popular = hit_rate(torch.ones(data.users, 1), counts[:, None], data)
    print(f"hit rate at {TOP}: {learned:.4f}, against {popular:.4f} for the most popular items")


if __name__ == "__main__":
    main()
