rule score_people:
    input:
        plan.get_inputs("score_people"),
        weights=plan.final_weights,
        cohort=rules.split_cohort.output.cohort,
    output:
        scores=get_path("work/scores/{shard}.pkl"),
    log:
        get_path("logs/score_people.{shard}.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("score_people")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("score_people")
    resources:
        mem_mb=estimates.get_memory("score_people"),
        runtime=estimates.get_runtime("score_people"),
    params:
        settings=plan.get_settings("score_people"),
    message:
        "Scoring, shard {wildcards.shard}"
    script:
        "../../scripts/score_people.py"


rule gather_scores:
    input:
        plan.get_inputs("gather_scores"),
        shards=plan.expand(
            "work/scores/*.pkl", range(estimates.scoring_shard_count if plan.final_weights else 0)
        ),
        cohort=rules.split_cohort.output.cohort,
        weights=plan.final_weights if study.reference else [],
        gwas_positions=plan.gwas_positions,
        model_scores=plan.expand("work/models/*.pkl", ["scores"] * plan.applies_models),
        predictions=plan.expand("work/models/*.pkl", ["predictions"] * plan.applies_models),
    output:
        normalizers=get_path("work/normalizers.pkl"),
        scores=get_path("individuals/scores.tsv.gz"),
        targets=plan.expand_traits("work/targets/*.pkl", study.traits),
        results=get_path("work/results/gather_scores.pkl"),
    log:
        get_path("logs/gather_scores.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("gather_scores")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("gather_scores")
    resources:
        mem_mb=estimates.get_memory("gather_scores"),
        runtime=estimates.get_runtime("gather_scores"),
    params:
        settings=plan.get_settings("gather_scores"),
    message:
        "Joining the scores to the target phenotypes"
    script:
        "../../scripts/gather_scores.py"
