"""Patches to `keras.Model`: its inputs, its training loop, and XLA."""
