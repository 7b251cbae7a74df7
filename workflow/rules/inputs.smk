if plan.is_demo:

    rule simulate_demo:
        output:
            DEMO_FILES,
        log:
            get_path("logs/simulate_demo.log"),
        localrule: True
        conda:
            ENVIRONMENT
        threads: estimates.get_threads("simulate_demo")
        resources:
            mem_mb=estimates.get_memory("simulate_demo"),
            runtime=estimates.get_runtime("simulate_demo"),
        params:
            settings=plan.get_settings("simulate_demo"),
        message:
            "Simulating the demo cohort"
        script:
            "../../scripts/simulate_demo.py"


rule decode_genotypes:
    input:
        plan.get_inputs("decode_genotypes", "{file}"),
    output:
        cache=get_path("work/decoded/{file}.cache"),
    log:
        get_path("logs/decode_genotypes.{file}.log"),
    group:
        estimates.get_group("decode_genotypes")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("decode_genotypes")
    resources:
        mem_mb=estimates.get_memory("decode_genotypes"),
        runtime=estimates.get_runtime("decode_genotypes"),
    params:
        settings=plan.get_settings("decode_genotypes", "{file}"),
    message:
        "Decoding genotype file {wildcards.file}"
    script:
        "../../scripts/decode_genotypes.py"


rule match_statistics:
    input:
        plan.get_inputs("match_statistics", "{score}"),
    output:
        statistics=get_path("work/matched/{score}.statistics.pkl"),
        log=get_path("matching/{score}.tsv.gz"),
        results=get_path("work/results/match_statistics.{score}.pkl"),
    log:
        get_path("logs/match_statistics.{score}.log"),
    group:
        estimates.get_group("match_statistics")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("match_statistics")
    resources:
        mem_mb=estimates.get_memory("match_statistics"),
        runtime=estimates.get_runtime("match_statistics"),
    params:
        settings=plan.get_settings("match_statistics", "{score}"),
    message:
        "Matching the summary statistics of {wildcards.score}"
    script:
        "../../scripts/match_statistics.py"


rule match_weights:
    input:
        plan.get_inputs("match_weights"),
    output:
        weights=plan.matched_weights,
        logs=[plan.outputs.get_match_log(score) for score in requirements.scoring_file_scores],
        results=get_path("work/results/match_weights.pkl"),
    log:
        get_path("logs/match_weights.log"),
    group:
        estimates.get_group("match_weights")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("match_weights")
    resources:
        mem_mb=estimates.get_memory("match_weights"),
        runtime=estimates.get_runtime("match_weights"),
    params:
        settings=plan.get_settings("match_weights"),
    message:
        "Matching the scoring files"
    script:
        "../../scripts/match_weights.py"


rule checksum_genotypes:
    input:
        plan.get_inputs("checksum_genotypes"),
    output:
        checksums=get_path("work/checksums.pkl"),
    log:
        get_path("logs/checksum_genotypes.log"),
    group:
        estimates.get_group("checksum_genotypes")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("checksum_genotypes")
    resources:
        mem_mb=estimates.get_memory("checksum_genotypes"),
        runtime=estimates.get_runtime("checksum_genotypes"),
    params:
        settings=plan.get_settings("checksum_genotypes"),
    message:
        "Computing checksums of the genotypes"
    script:
        "../../scripts/checksum_genotypes.py"
