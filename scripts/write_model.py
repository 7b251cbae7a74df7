from prsflow.workflow.runner import run_job

run_job(snakemake, "write_model")
