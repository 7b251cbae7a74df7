"""One module per Snakemake rule, with its `Parameters` and `run`.

The Snakefile imports these modules for their parameters, so each imports the numerical code inside `run`.
"""
