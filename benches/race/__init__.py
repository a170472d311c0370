"""Races recore against its peers. `docs/reference/performance.md` gives the method."""
