"""Recognise and read external GWAS summary statistics."""
