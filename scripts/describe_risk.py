from prsflow.workflow.runner import run_job

run_job(snakemake, "describe_risk")
