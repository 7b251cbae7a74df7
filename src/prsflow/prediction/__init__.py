"""A study's stored model: its assembly, its file, and its application to new samples."""
