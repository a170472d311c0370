"""The layers, and prefetching for them."""
