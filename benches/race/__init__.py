"""Races recore against its peers. `docs/performance.md` gives the method."""
