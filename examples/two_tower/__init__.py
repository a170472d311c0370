"""A two-tower retrieval model in plain PyTorch, but for the name of its embedding layer."""
