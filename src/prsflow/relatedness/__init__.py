"""Kinship estimation, and the grouping of samples into families."""
