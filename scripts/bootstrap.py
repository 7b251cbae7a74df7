from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.evaluating import draw_share

    targets = job.load_each("targets")
    job.save(draws={one.trait.name: draw_share(job.study, one, job.shard, job.threads) for one in targets})
