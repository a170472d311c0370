"""Saving and loading tables with a model's weights."""
