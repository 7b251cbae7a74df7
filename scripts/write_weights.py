from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.exporting import export_weights

    paths = {
        tuple(pair): Path(path) for pair, path in zip(job.settings["pairs"], job.output.files, strict=True)
    }
    for fitted in job.load_each("weights"):
        export_weights(paths, job.study, job.genotypes.variants, fitted, job.threads)
