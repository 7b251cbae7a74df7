"""Match external summary statistics, weights and reference panels to a cohort's variants."""
