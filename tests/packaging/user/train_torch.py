"""Trains a model in the store `trained`, and prints its first and last loss, then an operator's error."""

import recore
import recore.torch
import torch

ids, labels = torch.tensor([[7, 2**62], [-5, 7]]), torch.tensor([1.0, -1.0])
with recore.open("trained") as store:
    bags = recore.torch.EmbeddingBag(4, mode="sum", store=store, name="item", init=recore.Zeros())
    optimizer = torch.optim.SGD(bags.parameters(), 0.05)
    losses = []
    for _ in range(30):
        loss = (bags(ids).sum(1) - labels).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
print(losses[0], losses[-1])

try:
    torch.ops.recore.read("absent", ["item"], [4], None, [ids[0]])
except RuntimeError as error:
    print(error)
