"""Download, read and write PGS Catalog scoring files and plain weights."""
