rule compute_ld:
    input:
        plan.get_inputs("compute_ld"),
        variant_indices=rules.find_structure.output.variant_indices,
        cohort=rules.split_cohort.output.cohort,
        statistics=plan.variant_sources,
    output:
        ld=get_path("work/ld/{shard}.ld"),
    log:
        get_path("logs/compute_ld.{shard}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("compute_ld")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("compute_ld")
    resources:
        mem_mb=estimates.get_memory("compute_ld"),
        runtime=estimates.get_runtime("compute_ld"),
    params:
        settings=plan.get_settings("compute_ld"),
    message:
        "Linkage disequilibrium, shard {wildcards.shard}"
    script:
        "../../scripts/compute_ld.py"


rule compute_gwas_ld:
    input:
        plan.get_inputs("compute_gwas_ld"),
        variant_indices=rules.find_structure.output.variant_indices,
        cohort=rules.split_cohort.output.cohort,
        statistics=plan.matched_statistics,
    output:
        ld=plan.expand("work/gwas_ld/*.{shard}.ld", range(len(requirements.sumstats_scores))),
        file_indices=get_path("work/gwas_ld/indices.{shard}.pkl"),
        positions=get_path("work/gwas_ld/positions.{shard}.pkl"),
        results=get_path("work/results/compute_gwas_ld.{shard}.pkl"),
    log:
        get_path("logs/compute_gwas_ld.{shard}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("compute_gwas_ld")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("compute_gwas_ld")
    resources:
        mem_mb=estimates.get_memory("compute_gwas_ld"),
        runtime=estimates.get_runtime("compute_gwas_ld"),
    params:
        settings=plan.get_settings("compute_gwas_ld"),
    message:
        "Linkage disequilibrium for the external GWAS, shard {wildcards.shard}"
    script:
        "../../scripts/compute_gwas_ld.py"


rule learn_weights:
    input:
        plan.get_inputs("learn_weights", "{trait}"),
        unpack(plan.get_fit_inputs),
        ld=plan.expand("work/ld/*.ld", range(estimates.ld_shard_count)),
        variant_indices=rules.find_structure.output.variant_indices if study.ld_reference else [],
    output:
        weights=get_path("work/learned/{trait}.pkl"),
        results=get_path("work/results/learn_weights.{trait}.pkl"),
    log:
        get_path("logs/learn_weights.{trait}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("learn_weights")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("learn_weights")
    resources:
        mem_mb=estimates.get_memory("learn_weights"),
        runtime=estimates.get_runtime("learn_weights"),
    params:
        settings=plan.get_settings("learn_weights", "{trait}"),
    message:
        "Fitting weights for {wildcards.trait}"
    script:
        "../../scripts/learn_weights.py"


rule write_weights:
    input:
        plan.get_inputs("write_weights"),
        weights=plan.final_weights,
    output:
        files=list(plan.outputs.weights.values()),
    log:
        get_path("logs/write_weights.log"),
    group:
        estimates.get_group("write_weights")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("write_weights")
    resources:
        mem_mb=estimates.get_memory("write_weights"),
        runtime=estimates.get_runtime("write_weights"),
    params:
        settings=plan.get_settings("write_weights"),
    message:
        "Writing the weights"
    script:
        "../../scripts/write_weights.py"
