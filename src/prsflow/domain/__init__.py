"""The values that the layers above exchange: genotypes, traits, weights, settings and result tables."""
