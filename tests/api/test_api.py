"""The public functions, their docstring examples and their reference page."""

import doctest
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import prsflow
from prsflow.api.reference import list_documented_objects, render_reference_page
from prsflow.io.genotypes.opening import open_genotypes
from tests.studies import ROOT, read_table

EXAMPLES = [
    pytest.param(
        value, id=name, marks=[pytest.mark.studies] * bool(re.search("run_study|report|predict|load", name))
    )
    for name, value in list_documented_objects()
    if not isinstance(value, type)
]


@pytest.fixture
def samples(tmp_path, monkeypatch, small_cohort):
    (tmp_path / "simulated").symlink_to(small_cohort)
    monkeypatch.chdir(tmp_path)
    scores = prsflow.compute_scores(
        prsflow.read_genotypes("simulated/cohort.bed"), {"prs": "simulated/published.txt.gz"}
    )
    return read_table(small_cohort, "phenotypes.tsv").merge(scores)


@pytest.mark.parametrize("function", EXAMPLES)
def test_the_docstring_example_runs(function, samples):
    namespace = {"prsflow": prsflow, "samples": samples}
    example = doctest.DocTestParser().get_doctest(function.__doc__, namespace, function.__name__, None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0


def test_the_reference_page_is_current_and_its_walkthrough_runs(samples):
    page = (ROOT / "docs/python.md").read_text()
    assert page == render_reference_page(), "Run `make docs`."
    code, namespace = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    assert len(code.splitlines()) < 15
    exec(code, namespace)
    assert "t2d" in namespace["result"]._repr_html_()
    assert len(namespace["result"].plot("roc").axes[0].lines) >= 2


def test_a_gwas_and_scores_of_an_array_equal_direct_calculations(samples):
    files = prsflow.read_genotypes("simulated/cohort.bed")
    dosages = (
        open_genotypes([ROOT / "tests/reference/null.bed"]).read(np.arange(100)).to_dense().T.astype(float)
    )
    samples = samples.head(len(dosages))
    genotypes = prsflow.read_genotypes(dosages, variants=files.variants.head(100), sample_ids=samples["IID"])
    gwas = prsflow.run_gwas(
        genotypes, samples, "height", "quantitative", covariates="sex", pcs=0, model="fixed"
    )
    expected = smf.ols("height ~ sex + dosage", samples.assign(dosage=dosages[:, 3])).fit()
    actual = gwas.set_index("id").loc[files.variants["id"][3]]
    assert actual[["beta", "standard_error"]].tolist() == pytest.approx(
        [expected.params["dosage"], expected.bse["dosage"]], rel=1e-4
    )

    weights = genotypes.variants[["id", "effect_allele", "other_allele"]].assign(
        effect_weight=np.linspace(-1, 1, 100)
    )
    scores = prsflow.compute_scores(genotypes, weights)
    np.testing.assert_allclose(scores["score"], dosages @ weights["effect_weight"], atol=1e-6)


@pytest.mark.parametrize(("autosomes", "method"), [(None, "bootstrap"), (20, "family_bootstrap")])
def test_large_fid_groups_are_families_only_in_another_species(autosomes, method):
    score, noise = np.random.default_rng(0).normal(size=(2, 900))
    arrays = {
        "FID": [f"cross{index % 30}" for index in range(900)],
        "IID": np.arange(900) + 1,
        "y": score + noise,
        "prs": score,
    }
    metrics = prsflow.evaluate(arrays, "y", "quantitative", "prs", autosomes=autosomes, replicates=40).metrics
    assert metrics.query("metric == 'r2' and model == 'score'")["ci_method"].tolist() == [method]


@pytest.mark.parametrize("keyword", ["genotypes", "split", "pcs", "output"])
def test_evaluate_rejects_a_keyword_that_it_would_ignore(keyword):
    with pytest.raises(TypeError, match=keyword):
        prsflow.evaluate(pd.DataFrame(), "y", "binary", "prs", **{keyword: 1})


def test_importing_the_api_changes_no_global_state():
    code = """
import gc, os, sys, matplotlib, numba, numpy, pandas, scipy.linalg, threadpoolctl
def get_state():
    return (dict(os.environ), gc.get_threshold(), dict(matplotlib.rcParams), numpy.geterr(),
            numba.config.CACHE_DIR, "matplotlib.pyplot" in sys.modules,
            {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
expected = get_state()
from prsflow import *
assert get_state() == expected
"""
    subprocess.run([sys.executable, "-c", code], check=True)
