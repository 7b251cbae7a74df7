import gzip
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from prsflow.domain.genome import HUMAN
from prsflow.harmonization.inputs import read_scoring_sites, validate_genome_build
from prsflow.harmonization.sumstats import harmonize_sumstats
from prsflow.ld.reference_panel import align_reference_panel
from tests.cli.support import run_score, write_vcf
from tests.harmonization.support import (
    create_called_genotypes,
    create_cohort,
    create_gwas_table,
    create_scoring_file_input,
    create_sumstats_input,
    create_weights_table,
    load_weights,
    write_input,
)

# GRCh38 to GRCh37: chr1 moves by 77 up to 500,000, and 600,001 to 600,100 is inverted onto 900 to 801.
CHAIN = (
    "chain 9 chr1 248956422 + 0 500000 chr1 249250621 + 77 500077 1\n500000\n\n"
    "chain 8 chr1 248956422 + 600000 600100 chr1 249250621 - 249249721 249249821 2\n100\n\n"
)
WEIGHTS = (
    "chr_name chr_position effect_allele other_allele effect_weight\n"
    "1 23 G A 1\n1 600001 A T 10\n1 600002 G T 100\n1 550000 G A 0.1\n"
)
RECORDS = ["1 100 . A G 0/0 0/1", "1 899 . A C 0/1 0/0", "1 900 . A T 1/1 0/0"]


@pytest.fixture
def chain(tmp_path):
    path = tmp_path / "site/hg38/liftOver/hg38ToHg19.over.chain.gz"
    path.parent.mkdir(parents=True)
    path.write_bytes(gzip.compress(CHAIN.encode()))
    return str(path)


def test_score_lifts_positions_and_strands_and_logs_them(tmp_path, chain):
    weights, vcf = write_input(tmp_path, WEIGHTS), write_vcf(tmp_path, RECORDS)
    assert run_score(tmp_path, [weights], vcf, chains=[chain], logs=tmp_path).iloc[:, 0].tolist() == [120, 1]
    log = pd.read_table(tmp_path / f"{weights.stem}.matching.tsv.gz")
    assert log[["position", "lifted_position", "liftover", "status"]].to_numpy().tolist() == [
        [23, 100, "lifted", "matched"],
        [600001, 900, "strand_changed", "matched"],
        [600002, 899, "strand_changed", "matched"],
        [550000, 0, "unmapped", "unmapped"],
    ]


def test_sites_for_a_variant_only_vcf_are_lifted(tmp_path, chain):
    scoring_file = create_scoring_file_input(write_input(tmp_path, WEIGHTS, "#genome_build=hg38\n"))
    sites = read_scoring_sites([scoring_file], None, [chain])
    assert sites[["position", "effect_allele"]].to_numpy().tolist() == [
        [100, "G"],
        [900, "T"],
        [899, "C"],
        [0, "G"],
    ]


def test_chain_is_downloaded_once_when_declared_builds_differ(tmp_path, chain, monkeypatch):
    weights, vcf = write_input(tmp_path, WEIGHTS, "#genome_build=hg38\n"), write_vcf(tmp_path, RECORDS)
    monkeypatch.setenv("PRSFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PRSFLOW_CHAIN_URL", f"http://127.0.0.1:{server.server_port}")
        downloaded = run_score(tmp_path, [weights], vcf, genome_build="GRCh37")
        server.shutdown()
    assert downloaded.iloc[:, 0].tolist() == [120, 1]
    assert run_score(tmp_path, [weights], vcf, genome_build="GRCh37").equals(downloaded)


def test_statistics_and_panels_are_lifted(tmp_path, chain):
    genotypes = create_cohort()
    table = create_gwas_table(genotypes).drop(columns="rsid")
    table["base_pair_location"] -= 77
    settings = {"genome": HUMAN, "genome_build": None, "min_coverage": 0.75, "threads": 1, "chains": [chain]}
    sumstats = create_sumstats_input(write_input(tmp_path, table))
    harmonized = harmonize_sumstats(sumstats, genotypes.variants, genotypes.compute_moments, **settings)
    np.testing.assert_allclose(harmonized.statistics["beta"], table["beta"])
    panel = replace(
        genotypes, variants=genotypes.variants.assign(id=".", position=table["base_pair_location"])
    )
    aligned, indices = align_reference_panel(panel, genotypes, np.arange(200), np.ones(200, bool), 1, [chain])
    np.testing.assert_array_equal(aligned.read(indices).to_dense(), genotypes.read(np.arange(200)).to_dense())


def test_file_in_the_genotypes_build_is_not_lifted(tmp_path, chain):
    genotypes = create_cohort()
    harmonized = load_weights(tmp_path, create_weights_table(genotypes), genotypes, chains=[chain])
    assert (len(harmonized.weights), "liftover" in harmonized.log) == (200, False)


def test_check_finds_a_build_mismatch(tmp_path, chain):
    genotypes = create_cohort()
    table = create_weights_table(genotypes).assign(chr_position=genotypes.variants["position"] - 77)
    with_ids, without_ids = (
        create_scoring_file_input(write_input(tmp_path, content))
        for content in (table, table.drop(columns="rsID"))
    )
    assert [note.code for note in validate_genome_build(with_ids, genotypes, None, [])] == [
        "genome_build_mismatch"
    ]
    assert [note.code for note in validate_genome_build(without_ids, genotypes, None, [chain])] == [
        "lifted_over"
    ]
    with pytest.raises(InputError, match=r"genome builds differ.*`chains`"):
        validate_genome_build(without_ids, genotypes, None, [])


def test_file_that_is_not_a_chain_is_rejected(tmp_path):
    weights = write_input(tmp_path, WEIGHTS)
    with pytest.raises(InputError, match="is not a chain file"):
        run_score(tmp_path, [weights], write_vcf(tmp_path, RECORDS), chains=[str(weights)])


def test_grch38_positions_of_pgs000001_score_grch37_genotypes(tmp_path, public_data):
    grch37, grch38 = (
        pd.read_table(public_data / f"scoring_files/PGS000001_hmPOS_{build}.txt.gz", comment="#")
        for build in ("GRCh37", "GRCh38")
    )
    genotypes = create_called_genotypes(
        ["."] * 77, grch37["hm_chr"], grch37["hm_pos"], grch37["effect_allele"], grch37["other_allele"]
    )
    table = grch38[["hm_chr", "hm_pos", "effect_allele", "other_allele", "effect_weight"]]
    chains = sorted(map(str, (public_data / "chains").iterdir()))
    harmonized = load_weights(tmp_path, table, genotypes, chains=chains)
    np.testing.assert_array_equal(harmonized.weights.by_dosage[:, 1], grch37["effect_weight"])
