from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.linkage import ld_rows, write_ld_shard

    statistics = None if job.settings["every_variant"] else job.load_named("statistics").values()
    write_ld_shard(
        Path(job.output.ld),
        job.study,
        genotypes=job.genotypes,
        panel=job.open_genotypes("ld_reference"),
        cohort=job.load("cohort"),
        rows=ld_rows(job.load("rows"), statistics),
        correlations=job.settings["correlations"],
        shard=job.shard,
        threads=job.threads,
    )
