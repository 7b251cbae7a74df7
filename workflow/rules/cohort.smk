rule count_genotypes:
    input:
        plan.get_inputs("count_genotypes"),
        statistics=plan.variant_sources,
    output:
        counts=get_path("work/counts/{shard}.pkl"),
    log:
        get_path("logs/count_genotypes.{shard}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("count_genotypes")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("count_genotypes")
    resources:
        mem_mb=estimates.get_memory("count_genotypes"),
        runtime=estimates.get_runtime("count_genotypes"),
    params:
        settings=plan.get_settings("count_genotypes"),
    message:
        "Counting genotypes, shard {wildcards.shard}"
    script:
        "../../scripts/count_genotypes.py"


rule find_structure:
    input:
        plan.get_inputs("find_structure"),
        counts=plan.expand("work/counts/*.pkl", range(estimates.shard_count)),
    output:
        structure=get_path("work/structure.pkl"),
        variant_indices=get_path("work/passing_variants.pkl"),
        results=get_path("work/results/find_structure.pkl"),
    log:
        get_path("logs/find_structure.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("find_structure")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("find_structure")
    resources:
        mem_mb=estimates.get_memory("find_structure"),
        runtime=estimates.get_runtime("find_structure"),
    params:
        settings=plan.get_settings("find_structure"),
    message:
        "Quality control, kinship and principal components"
    script:
        "../../scripts/find_structure.py"


rule split_cohort:
    input:
        plan.get_inputs("split_cohort"),
        structure=rules.find_structure.output.structure if study.genotypes else [],
    output:
        cohort=get_path("work/cohort.pkl"),
        training=plan.expand_traits("work/training/*.pkl", requirements.training_traits),
        samples=get_path("individuals/samples.tsv"),
    log:
        get_path("logs/split_cohort.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("split_cohort")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("split_cohort")
    resources:
        mem_mb=estimates.get_memory("split_cohort"),
        runtime=estimates.get_runtime("split_cohort"),
    params:
        settings=plan.get_settings("split_cohort"),
    message:
        "Joining the sample tables and splitting the cohort"
    script:
        "../../scripts/split_cohort.py"
