"""Tables in state dicts: as copies of their rows, or as references to checkpoints."""
