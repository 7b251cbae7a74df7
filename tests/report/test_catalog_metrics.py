from prsflow.domain.results import ResultTables
from prsflow.report.catalog_metrics import build_catalog_metrics
from tests.report.synthetic import create_study, create_tables

AUROC = "Area Under the Receiver-Operating Characteristic Curve (AUROC)"


def test_rows_have_per_sd_effects_and_corrected_full_model_metrics():
    study = create_study()
    table = build_catalog_metrics(create_tables(study), study)
    rows = table.set_index(["Reported Trait", "Evaluated Score", "PGS Sample Set (PSS)"])
    t2d, cad = rows.loc["t2d", "ensemble", "all"], rows.loc["cad", "ensemble", "all"]
    assert t2d["Odds Ratio (OR)"] == cad["Hazard Ratio (HR)"] == "1.62 [1.59 - 1.64]"
    assert t2d[AUROC] == "0.733 [0.711 - 0.756]"
    assert cad["Concordance Statistic (C-index)"] == "0.753 [0.731 - 0.776]"
    assert rows.loc["height", "ensemble", "all"]["R2"] == "0.323 [0.301 - 0.346]"
    assert t2d["Beta"] == t2d["Hazard Ratio (HR)"] == cad[AUROC] == ""
    assert (t2d["Number of Individuals"], t2d["Number of Cases"]) == ("2000", "400")
    assert set(table["PGS Sample Set (PSS)"]) == {"all", "ancestry=north", "ancestry=south"}


def test_study_without_traits_gives_only_the_header():
    table = build_catalog_metrics(ResultTables(), create_study(traits={}))
    assert table.empty
    assert AUROC in table
