from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.auditing import audit

    cohort, rows, traits = job.load("cohort"), job.load("rows"), job.settings["traits"]
    job.save(findings=audit(job.study, traits, job.genotypes, rows, job.samples, cohort, job.threads))
