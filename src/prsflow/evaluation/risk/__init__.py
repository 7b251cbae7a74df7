"""Absolute risk, calibration and clinical utility of polygenic scores."""
