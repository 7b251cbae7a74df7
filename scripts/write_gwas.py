from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.exporting import export_gwas

    (fits,) = job.load("training").values()
    shards, path = job.load_each("shards"), Path(job.output.table)
    job.save(findings=export_gwas(path, job.study, job.genotypes.variants, fits, shards, job.threads))
