rule write_model:
    input:
        plan.get_inputs("write_model"),
        weights=plan.final_weights,
        structure=rules.find_structure.output.structure,
        cohort=rules.split_cohort.output.cohort,
        normalizers=rules.gather_scores.output.normalizers,
        targets=rules.gather_scores.output.targets,
        results=plan.expand("work/results/*.pkl", ["evaluate_scores"] * bool(study.traits)),
    output:
        model=get_path("model.zip"),
    log:
        get_path("logs/write_model.log"),
    group:
        estimates.get_group("write_model")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("write_model")
    resources:
        mem_mb=estimates.get_memory("write_model"),
        runtime=estimates.get_runtime("write_model"),
    params:
        settings=plan.get_settings("write_model"),
    message:
        "Writing the model"
    script:
        "../../scripts/write_model.py"


rule apply_models:
    input:
        plan.get_inputs("apply_models"),
    output:
        scores=get_path("work/models/scores.pkl"),
        predictions=get_path("work/models/predictions.pkl"),
        results=get_path("work/results/apply_models.pkl"),
    log:
        get_path("logs/apply_models.log"),
    group:
        estimates.get_group("apply_models")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("apply_models")
    resources:
        mem_mb=estimates.get_memory("apply_models"),
        runtime=estimates.get_runtime("apply_models"),
    params:
        settings=plan.get_settings("apply_models"),
    message:
        "Applying the model files"
    script:
        "../../scripts/apply_models.py"
