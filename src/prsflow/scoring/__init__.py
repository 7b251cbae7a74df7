"""Apply weights to genotypes."""
