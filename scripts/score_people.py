from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.scores import own_part, score_shard

    fitted = {}
    for whole in job.load_each("weights"):
        fitted |= own_part(whole, job.genotypes, job.shard)
    job.save(scores=score_shard(job.genotypes, fitted, job.load("cohort").assignment.folds, job.threads))
