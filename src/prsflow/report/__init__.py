"""The HTML report, its figures and the methods text, rendered from the result tables."""
