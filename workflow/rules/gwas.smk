rule fit_null_model:
    input:
        plan.get_inputs("fit_null_model"),
        variant_indices=rules.find_structure.output.variant_indices,
        training=plan.expand_traits("work/training/*.pkl", requirements.gwas_traits),
    output:
        models=get_path("work/null_models.pkl"),
    log:
        get_path("logs/fit_null_model.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("fit_null_model")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("fit_null_model")
    resources:
        mem_mb=estimates.get_memory("fit_null_model"),
        runtime=estimates.get_runtime("fit_null_model"),
    params:
        settings=plan.get_settings("fit_null_model"),
    message:
        "Fitting the GWAS null models"
    script:
        "../../scripts/fit_null_model.py"


rule run_gwas:
    input:
        plan.get_inputs("run_gwas"),
        variant_indices=rules.find_structure.output.variant_indices,
        models=rules.fit_null_model.output.models,
    output:
        statistics=plan.expand_traits("work/gwas/*.{shard}.pkl", requirements.gwas_traits),
    log:
        get_path("logs/run_gwas.{shard}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("run_gwas")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("run_gwas")
    resources:
        mem_mb=estimates.get_memory("run_gwas"),
        runtime=estimates.get_runtime("run_gwas"),
    params:
        settings=plan.get_settings("run_gwas"),
    message:
        "GWAS, shard {wildcards.shard}"
    script:
        "../../scripts/run_gwas.py"


rule write_gwas:
    input:
        plan.get_inputs("write_gwas"),
        shards=plan.expand("work/gwas/{trait}.*.pkl", range(estimates.shard_count)),
        training=get_path("work/training/{trait}.pkl"),
    output:
        table=get_path("gwas/{trait}.tsv.gz"),
        metadata=get_path("gwas/{trait}.tsv.gz-meta.yaml"),
        results=get_path("work/results/write_gwas.{trait}.pkl"),
    log:
        get_path("logs/write_gwas.{trait}.log"),
    group:
        estimates.get_group("write_gwas")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("write_gwas")
    resources:
        mem_mb=estimates.get_memory("write_gwas"),
        runtime=estimates.get_runtime("write_gwas"),
    params:
        settings=plan.get_settings("write_gwas"),
    message:
        "Writing the GWAS of {wildcards.trait}"
    script:
        "../../scripts/write_gwas.py"
