from prsflow.pipeline.job import running

with running(snakemake) as job:
    from prsflow.findings import merged
    from prsflow.stages.evaluating import measure

    shares, findings = list(job.load_each("draws")), []
    for target in job.load_each("targets"):
        draws = [share[target.trait.name] for share in shares]
        findings.append(measure(job.study, target, draws, job.threads))
    job.save(findings=merged(findings))
