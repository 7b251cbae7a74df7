from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.ld.matrix import open_ld
    from prsflow.stages.learning import learn_trait
    from prsflow.stages.shards import joined_analyses

    trait = job.settings["trait"]
    weights, findings = learn_trait(
        job.study,
        trait,
        genotypes=job.genotypes,
        ld=open_ld([Path(path) for path in job.input.ld]),
        passing=job.load("rows"),
        fits=job.load_named("training").get(trait),
        gwas=joined_analyses(job.load_each("gwas")),
        statistics=job.load_named("statistics"),
        weights={name: fits[0] for (_, name), fits in job.load_named("weights").items()},
        threads=job.threads,
    )
    job.save(weights=weights, findings=findings)
