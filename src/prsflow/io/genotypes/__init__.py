"""Genotype formats: PLINK 1, PLINK 2, BGEN, VCF and BCF."""
