"""The analyses of clinical papers: added value over an existing risk, interactions and family effects."""
