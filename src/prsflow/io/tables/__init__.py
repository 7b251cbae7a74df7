"""Delimited text tables and workbooks: dialect detection, reading and writing."""
