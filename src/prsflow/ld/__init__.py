"""Linkage disequilibrium (LD): computed once per study, and shared by every trait and method."""
