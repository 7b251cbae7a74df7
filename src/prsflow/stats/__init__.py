"""Statistics without genetics: linear algebra, outcomes, regression models and concordance."""
