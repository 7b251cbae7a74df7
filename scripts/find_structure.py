from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.cohort import structure_of

    counts = list(job.load_each("counts"))
    structure = structure_of(job.study, job.genotypes, counts, job.settings["max_kinship"], job.threads)
    job.save(structure=structure, rows=structure.rows, findings=structure.tables)
