"""Stepping tables, with PyTorch's optimizers or with recore's."""
