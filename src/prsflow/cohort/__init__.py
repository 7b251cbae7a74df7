"""The structure of a cohort, and its split into discovery, tuning and target sets."""
