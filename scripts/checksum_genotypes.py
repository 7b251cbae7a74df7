from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.pipeline.provenance import checksums

    job.save(checksums=checksums(job.settings["files"], job.threads))
