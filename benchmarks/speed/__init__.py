"""Timings of prsflow's stages and commands, compared with peer tools."""
