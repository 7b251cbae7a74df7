import pytest

from prsflow.config.loading import parse_study
from prsflow.core.errors import InputError
from prsflow.harmonization.inputs import read_annotations
from prsflow.simulate.study import simulate_study
from tests.harmonization.support import create_cohort, write_input
from tests.studies import read_table, run_study


def parse_score(**score):
    config = {"genotypes": "g.bed", "samples": "s.tsv", "traits": {"y": {"type": "binary"}}}
    return parse_study(config | {"scores": {"x": {"method": "bayes", **score}}}, "config")


def test_sumstats_list_gives_each_file_a_key_and_its_settings():
    study = parse_score(sumstats=["a", "study", {"path": "b", "n": 5, "ld_reference": "q"}], ld_reference="p")
    assert {
        key: (gwas.sumstats.path, gwas.sumstats.sample_size, gwas.ld_reference)
        for key, gwas in study.external_gwas.items()
    } == {"x": ("a", None, ["p"]), "x.gwas3": ("b", 5, ["q"])}
    assert study.requirements.gwas_traits == ["y"]
    assert parse_study(study.model_dump(), "dump") == study


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ({"sumstats": ["a", "b"], "method": "clump_threshold"}, "require `method: bayes`"),
        ({"sumstats": ["a", "b"], "n": 5}, "per file"),
        ({"sumstats": ["a", "a"]}, "twice"),
        ({"sumstats": []}, "names no file"),
        ({"sumstats": ["a", {"path": "b", "m": 5}]}, "Unknown key 'm'"),
        ({"ld_reference": "p"}, "top level"),
    ],
)
def test_invalid_sumstats_list_is_rejected(score, message):
    with pytest.raises(InputError, match=message):
        parse_score(**score)


def test_annotations_match_by_id_or_position(tmp_path):
    genotypes = create_cohort(4)
    path = write_input(tmp_path, "SNP CHR BP coding score\nrs3 1 7 1 0.5\n. 1 1000 NA 2\nrs9 1 9 1 1\n")
    table = read_annotations(path, genotypes.variants, genotypes.genome)
    assert table.to_dict("index") == {0: {"coding": 0, "score": 2}, 2: {"coding": 1, "score": 0.5}}


@pytest.mark.studies
def test_each_gwas_of_a_joint_fit_gets_ld_of_its_ancestry(tmp_path):
    simulate_study(tmp_path / "data", seed=1, threads=1, people=540, variants=2_500, gwas_people=3_000)
    sumstats = ["study", "data/gwas_a.tsv.gz", "data/gwas_b.tsv.gz"]
    sumstats.append({"path": "data/gwas_related.tsv.gz", "ld_reference": "data/panel_a.bed"})
    config = {
        "genotypes": "data/cohort.bed",
        "samples": "data/phenotypes.tsv",
        "reference": {"genotypes": "data/reference.bed", "labels": "data/labels.tsv"},
        "traits": {"height": {"type": "quantitative"}},
        "scores": {"joint": {"method": "bayes", "sumstats": sumstats, "annotations": "data/annotations.tsv"}},
        "bootstrap": {"replicates": 20},
        "shards": 2,
    }
    run_study(tmp_path, config)
    notes = "\n".join(read_table(tmp_path / "out", "tables/notes.tsv")["text"])
    assert "gwas_a.tsv.gz: LD is from the nearest ancestry in `reference` (500 samples" in notes
    assert "gwas_b.tsv.gz: LD is from the nearest ancestry in the cohort (360 samples" in notes
    assert "gwas_related.tsv.gz: LD is from its `ld_reference`" in notes
    log = read_table(tmp_path / "out", "matching/joint.gwas4.tsv.gz")
    assert log["id"].equals(read_table(tmp_path, "data/gwas_related.tsv.gz")["rsid"])


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    simulate_study(directory / "data", seed=2, threads=1, people=900, variants=2_500, gwas_people=6_000)
    phenotypes = read_table(directory, "data/phenotypes.tsv")
    phenotypes["set"] = ["target"] * 600 + ["tuning"] * 300  # The tuning set has only ancestry B.
    phenotypes.to_csv(directory / "data/phenotypes.tsv", sep="\t", index=False)
    return directory


def run_ensemble(directory, members, **settings):
    """Return the R2 of each score with the true genetic value, by ancestry."""
    scores = {name: {"overlap": "none", "method": "bayes", **score} for name, score in members.items()}
    config = {
        "genotypes": "data/cohort.bed",
        "samples": "data/phenotypes.tsv",
        "traits": {"height": {"type": "quantitative"}},
        "scores": {"ensemble": {"method": "ensemble"}, **scores},
        "bootstrap": {"replicates": 20},
    }
    run_study(directory, config | settings)
    table = read_table(directory / settings["output"], "individuals/scores.tsv.gz").set_index("IID")
    truth = read_table(directory, "data/truth.tsv").set_index("IID")["height"]
    ancestry = read_table(directory, "data/phenotypes.tsv").set_index("IID")["ancestry"]
    return table.groupby(ancestry).apply(lambda group: group.corrwith(truth)) ** 2


@pytest.mark.studies
def test_an_ensemble_of_separate_gwas_serves_the_ancestry_that_its_tuning_set_lacks(study_directory):
    members = {name: {"sumstats": f"data/gwas_{name}.tsv.gz"} for name in "ab"}
    r2 = run_ensemble(study_directory, members, output="separate", split={"column": "set"})
    assert (r2["height.ensemble"] > 0.95 * r2[["height.a", "height.b"]].max(axis=1)).all()
    candidates = read_table(study_directory / "separate", "tables/ensemble.tsv")["candidate"]
    assert candidates.tolist() == ["joint fit for a (gwas_a.tsv.gz + gwas_b.tsv.gz)"]


@pytest.mark.studies
def test_a_small_cohort_is_tuned_from_the_statistics_and_evaluated_whole(study_directory):
    members = {
        name: {"sumstats": "data/gwas_a.tsv.gz", "method": name} for name in ("bayes", "clump_threshold")
    }
    r2 = run_ensemble(study_directory, members, output="small").loc["A"]
    output_directory = study_directory / "small"
    assert set(read_table(output_directory, "individuals/samples.tsv")["set"]) == {"target"}
    assert (
        r2["height.ensemble"] > 0.97 * r2["height.bayes"]
        and r2["height.clump_threshold"] > 0.75 * r2["height.bayes"]
    )
    assert "held-out fraction of its GWAS" in (output_directory / "methods.txt").read_text()
