from prsflow.workflow.runner import run_job

run_job(snakemake, "fit_null_model")
