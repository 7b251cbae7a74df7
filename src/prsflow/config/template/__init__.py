"""`prsflow init`: a commented config inferred from input files."""
