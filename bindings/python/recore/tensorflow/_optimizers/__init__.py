"""Stepping tables with Keras's optimizers."""
