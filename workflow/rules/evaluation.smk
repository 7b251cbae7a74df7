rule bootstrap:
    input:
        plan.get_inputs("bootstrap"),
        targets=rules.gather_scores.output.targets,
    output:
        replicates=get_path("work/replicates/{shard}.pkl"),
    log:
        get_path("logs/bootstrap.{shard}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("bootstrap")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("bootstrap")
    resources:
        mem_mb=estimates.get_memory("bootstrap"),
        runtime=estimates.get_runtime("bootstrap"),
    params:
        settings=plan.get_settings("bootstrap"),
    message:
        "Bootstrap, shard {wildcards.shard}"
    script:
        "../../scripts/bootstrap.py"


rule evaluate_scores:
    input:
        plan.get_inputs("evaluate_scores"),
        targets=rules.gather_scores.output.targets,
        replicates=plan.expand("work/replicates/*.pkl", range(study.bootstrap.jobs)),
    output:
        results=get_path("work/results/evaluate_scores.pkl"),
    log:
        get_path("logs/evaluate_scores.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("evaluate_scores")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("evaluate_scores")
    resources:
        mem_mb=estimates.get_memory("evaluate_scores"),
        runtime=estimates.get_runtime("evaluate_scores"),
    params:
        settings=plan.get_settings("evaluate_scores"),
    message:
        "Metrics, intervals and comparisons"
    script:
        "../../scripts/evaluate_scores.py"


rule describe_risk:
    input:
        plan.get_inputs("describe_risk"),
        targets=rules.gather_scores.output.targets,
    output:
        results=get_path("work/results/describe_risk.pkl"),
    log:
        get_path("logs/describe_risk.log"),
    group:
        estimates.get_group("describe_risk")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("describe_risk")
    resources:
        mem_mb=estimates.get_memory("describe_risk"),
        runtime=estimates.get_runtime("describe_risk"),
    params:
        settings=plan.get_settings("describe_risk"),
    message:
        "Calibration and absolute risk"
    script:
        "../../scripts/describe_risk.py"


rule detect_overlap:
    input:
        plan.get_inputs("detect_overlap"),
        variant_indices=rules.find_structure.output.variant_indices,
        statistics=plan.matched_statistics,
        targets=rules.gather_scores.output.targets,
    output:
        results=get_path("work/results/detect_overlap.pkl"),
    log:
        get_path("logs/detect_overlap.log"),
    group:
        estimates.get_group("detect_overlap")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("detect_overlap")
    resources:
        mem_mb=estimates.get_memory("detect_overlap"),
        runtime=estimates.get_runtime("detect_overlap"),
    params:
        settings=plan.get_settings("detect_overlap"),
    message:
        "Testing for sample overlap"
    script:
        "../../scripts/detect_overlap.py"


rule audit_pitfalls:
    input:
        plan.get_inputs("audit_pitfalls"),
        variant_indices=rules.find_structure.output.variant_indices,
        cohort=rules.split_cohort.output.cohort,
    output:
        results=get_path("work/results/audit_pitfalls.pkl"),
    log:
        get_path("logs/audit_pitfalls.log"),
    group:
        estimates.get_group("audit_pitfalls")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("audit_pitfalls")
    resources:
        mem_mb=estimates.get_memory("audit_pitfalls"),
        runtime=estimates.get_runtime("audit_pitfalls"),
    params:
        settings=plan.get_settings("audit_pitfalls"),
    message:
        "Auditing the pitfalls"
    script:
        "../../scripts/audit_pitfalls.py"
