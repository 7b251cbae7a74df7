from prsflow.workflow.runner import run_job

run_job(snakemake, "apply_models")
