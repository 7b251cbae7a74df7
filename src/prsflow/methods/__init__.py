"""Methods that fit score weights to summary statistics, and their registry."""
