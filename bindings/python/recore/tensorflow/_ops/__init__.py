"""The ops, and their arguments."""
