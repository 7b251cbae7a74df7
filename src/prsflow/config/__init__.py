"""A study as a whole: its config, its requirements, its output paths and its provenance."""
