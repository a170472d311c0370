"""One store for all the ranks of a torchrun job: hosted by them, or on separate servers."""

from ._store import connect, open

__all__ = ["connect", "open"]
