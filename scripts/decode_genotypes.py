from pathlib import Path

from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.stages.decoding import decode_file

    scores = None if job.settings["every_variant"] else list(job.study.scores.values())
    decode_file(Path(job.settings["path"]), Path(job.output.store), scores, job.threads)
