from prsflow.pipeline.job import running, save

with running(snakemake) as job:
    from prsflow.stages.association import gwas_shard

    fits, tuned = job.load_named("training"), job.settings["tuned"]
    by_trait = gwas_shard(job.genotypes, job.load("rows"), fits, tuned, job.shard, job.threads)
    for analyses, path in zip(by_trait.values(), job.output.statistics, strict=True):
        save(path, analyses)
