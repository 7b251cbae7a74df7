"""Simulated cohorts with known genetic values, ancestry and relatives."""
