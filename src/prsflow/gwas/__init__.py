"""Genome-wide association tests, and their export."""
