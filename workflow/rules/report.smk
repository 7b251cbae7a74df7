rule write_tables:
    input:
        plan.get_inputs("write_tables"),
        results=plan.results,
    output:
        tables=report(plan.outputs.required_tables, caption="../report/tables.rst", category="Tables"),
    log:
        get_path("logs/write_tables.log"),
    group:
        estimates.get_group("write_tables")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("write_tables")
    resources:
        mem_mb=estimates.get_memory("write_tables"),
        runtime=estimates.get_runtime("write_tables"),
    params:
        settings=plan.get_settings("write_tables"),
    message:
        "Writing the tables"
    script:
        "../../scripts/write_tables.py"


rule write_report:
    input:
        plan.get_inputs("write_report"),
        results=plan.results,
        checksums=rules.checksum_genotypes.output.checksums if study.genotypes else [],
    output:
        page=report(get_path("report.html"), caption="../report/page.rst", category="Report"),
        figures=report(
            directory(get_path("figures")),
            patterns=["{name}.svg"],
            caption="../report/figures.rst",
            category="Figures",
        ),
        methods=get_path("methods.txt"),
        provenance=get_path("provenance.json"),
        summary=get_path("work/summary.txt"),
    log:
        get_path("logs/write_report.log"),
    priority: CRITICAL_PATH
    group:
        estimates.get_group("write_report")
    conda:
        ENVIRONMENT
    threads: estimates.get_threads("write_report")
    resources:
        mem_mb=estimates.get_memory("write_report"),
        runtime=estimates.get_runtime("write_report"),
    params:
        settings=plan.get_settings("write_report"),
    message:
        "Drawing the figures and writing the report"
    script:
        "../../scripts/write_report.py"
