"""A cluster on one machine. The tests and the benchmarks use it too."""
