"""Each table's state in this process, and the calls on it that need no autograd."""
