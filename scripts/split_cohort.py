from prsflow.pipeline.job import running, save

with running(snakemake) as job:
    from prsflow.stages.people import form_cohort, samples_table, target_data, training_fits
    from prsflow.tables.writing import write_table

    cohort = form_cohort(job.study, job.samples, job.load("structure"), **job.settings["options"])
    for name in job.study.traits:
        target_data(job.study, cohort, job.samples, name)  # An empty target stops the study early.
    for name, path in zip(job.settings["training"], job.output.training, strict=True):
        save(path, {name: training_fits(cohort, job.samples, name)})
    write_table(samples_table(cohort, job.samples), job.output.samples)
    job.save(cohort=cohort)
