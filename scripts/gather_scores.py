from prsflow.pipeline.job import running, save

with running(snakemake) as job:
    from prsflow.stages import targets
    from prsflow.tables.writing import write_table

    study, samples, cohort = job.study, job.samples, job.load("cohort")
    scores = targets.gathered_scores(study, samples, job.load_each("shards"))
    normalised = targets.normalised_scores(study, cohort, scores)
    write_table(targets.scores_table(study, samples, scores), job.output.scores, threads=job.threads)
    for path in job.output.normalised:
        write_table(targets.scores_table(study, samples, normalised), path, digits=6, threads=job.threads)
    for name, path in zip(study.traits, job.output.targets, strict=True):
        save(
            path,
            targets.build_target(
                study, name, samples=samples, cohort=cohort, scores=scores, normalised=normalised
            ),
        )
    job.save(findings=targets.people_tables(study, samples, cohort))
