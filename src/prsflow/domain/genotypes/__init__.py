"""Genotypes in memory: the dataset, its blocks, and the kernels on those blocks."""
