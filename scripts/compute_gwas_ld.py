from prsflow.workflow.runner import run_job

run_job(snakemake, "compute_gwas_ld")
