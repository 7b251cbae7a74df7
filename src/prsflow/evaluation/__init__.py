"""Predictive accuracy of scores in the target set: arrays in, result tables out."""
