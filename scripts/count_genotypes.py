from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.cohort import count_shard

    statistics = None if job.settings["every_variant"] else job.load_named("statistics").values()
    job.save(counts=count_shard(job.study, job.genotypes, statistics, job.shard, job.threads))
