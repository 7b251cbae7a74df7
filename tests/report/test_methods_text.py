import re

from prsflow.domain.results import ResultTables
from prsflow.methods.bayes import Bayes
from prsflow.methods.registry import METHODS
from prsflow.report.methods_text import render_methods_text
from prsflow.report.page import write_report
from tests.report.synthetic import TRAITS, create_study, create_tables


def test_references_are_numbered_in_citation_order():
    study = create_study()
    text = render_methods_text(create_tables(study), study, {"prsflow": "9.9"})
    cited = list(dict.fromkeys(re.findall(r"\[(\d+)\]", text)))
    assert cited == re.findall(r"^(\d+)\. ", text, re.MULTILINE) == [str(n + 1) for n in range(len(cited))]
    assert "[@" not in text
    assert "/home/" not in text
    for phrase in ("prsflow 9.9", "Manichaikul", "Lee SH", "Harrell", "LDpred2", "prevalence of 0.1"):
        assert phrase in text


def test_steps_that_did_not_run_are_neither_described_nor_cited():
    study = create_study({"y": TRAITS["height"]}, {"prs": {"column": "prs"}}, genotypes=[])
    text = render_methods_text(ResultTables(metrics=create_tables(study)["metrics"]), study, {})
    assert "linear regression in 2,000 people, adjusted for age and sex" in text
    for phrase in ("GWAS", "KING", "PCs", "Snakemake", "liability", "Cox", "DeLong", "discovery", "Holm"):
        assert phrase not in text


def test_a_newly_registered_method_is_reported_by_its_description(monkeypatch, tmp_path):
    class Ridge(Bayes):
        name = "ridge"
        description = "ridge regression"

    monkeypatch.setitem(METHODS, "ridge", Ridge())
    study = create_study({"y": TRAITS["height"]}, {"new": {"method": "bayes"}})
    study.scores["new"] = study.scores["new"].model_copy(update={"method": "ridge"})
    tables = ResultTables(metrics=create_tables(study)["metrics"].query("group == 'all'"))
    write_report(tmp_path / "report.html", tables, study, tmp_path, {})
    expected = "was learned from this GWAS by ridge regression."
    assert expected in render_methods_text(tables, study, {})
    assert expected in (tmp_path / "report.html").read_text("utf-8")


def test_every_gwas_of_a_joint_fit_is_named():
    scores = {"joint": {"method": "bayes", "sumstats": ["study", "/data/eur.tsv", {"path": "afr.tsv"}]}}
    text = render_methods_text(ResultTables(), create_study(scores=scores), {})
    assert "this GWAS, the summary statistics in eur.tsv and the summary statistics in afr.tsv by" in text
