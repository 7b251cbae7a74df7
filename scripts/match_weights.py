from pathlib import Path

from prsflow.pipeline.job import running, save

with running(snakemake) as job:
    from prsflow.findings import merged
    from prsflow.stages.matching import match_weights

    findings = []
    for name, path, log in zip(job.study.scores, job.output.weights, job.output.logs, strict=True):
        weights, found = match_weights(job.study, name, job.genotypes, Path(log), job.threads)
        save(path, {(None, name): [weights]})
        findings.append(found)
    job.save(findings=merged(findings))
