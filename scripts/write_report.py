from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.atomic import write_text
    from prsflow.findings import merged
    from prsflow.pipeline.provenance import checksums, provenance
    from prsflow.stages.reporting import finish_study

    inputs = (job.load("checksums") or {}) | checksums(job.settings["files"], job.threads)
    record = provenance(job.settings["config"], inputs, snakemake=job.settings["snakemake"])
    summary = finish_study(job.study, merged(job.load_each("findings")), record, job.threads)
    write_text(job.output.summary, summary)
