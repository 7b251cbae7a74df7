"""Sample tables and ID lists: traits, covariates, groups and precomputed scores."""
