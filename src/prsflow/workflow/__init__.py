"""The glue between Snakemake and the steps: the plan, resources, the job runner and progress."""
