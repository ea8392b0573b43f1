"""Each step of a run: it reads through `sources`, decides through `rules` and `testing`, and adds to a `Draft`."""
