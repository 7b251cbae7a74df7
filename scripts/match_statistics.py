from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.matching import match_statistics

    statistics, findings = match_statistics(job.study, job.genotypes, Path(job.output.log), job.threads)
    job.save(statistics=statistics, findings=findings)
