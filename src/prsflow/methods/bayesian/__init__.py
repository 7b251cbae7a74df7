"""The numerical code of the `bayes` method."""
