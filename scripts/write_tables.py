from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.findings import merged
    from prsflow.stages.reporting import write_tables

    write_tables(job.study, merged(job.load_each("findings")))
