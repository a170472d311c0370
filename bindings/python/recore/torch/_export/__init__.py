"""Models that carry their rows, and need no store."""
