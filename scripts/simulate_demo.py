from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.simulate.cohort import simulate_cohort

    simulate_cohort(Path(job.output[0]).parent, people=8_000, variants=20_000, seed=1, threads=job.threads)
