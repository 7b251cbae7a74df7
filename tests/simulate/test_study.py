import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress

from prsflow.core.errors import InputError
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.simulate.study import simulate_study


def test_gwas_of_the_cohort_equals_a_plain_regression(tmp_path):
    simulate_study(tmp_path, seed=1, threads=2, people=600, variants=300, gwas_people=200, target_overlap=1)
    genotypes = open_genotypes([tmp_path / "cohort.bed"])
    phenotypes, truth, gwas = (
        pd.read_csv(tmp_path / name, sep="\t") for name in ("phenotypes.tsv", "truth.tsv", "gwas_a.tsv.gz")
    )
    assert truth["height"].groupby(phenotypes["ancestry"]).var().tolist() == pytest.approx(
        [0.3, 0.3], abs=0.08
    )
    rows = gwas.iloc[::30]
    variant_indices = pd.Index(genotypes.variants["id"]).get_indexer(rows["rsid"])
    assert list(genotypes.variants["effect_allele"].iloc[variant_indices]) == list(rows["effect_allele"])
    fits = [
        linregress(dosages[:200], phenotypes["height"][:200] / 9)
        for dosages in genotypes.read(variant_indices).to_dense()
    ]
    np.testing.assert_allclose(rows["beta"], [fit.slope for fit in fits], atol=1e-3)
    np.testing.assert_allclose(rows["standard_error"], [fit.stderr for fit in fits], rtol=1e-3)


def test_overlap_larger_than_the_gwas_is_rejected(tmp_path):
    with pytest.raises(InputError, match="target_overlap"):
        simulate_study(tmp_path, seed=1, threads=1, gwas_people=100, target_overlap=1)
