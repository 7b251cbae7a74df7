"""The joint fit, on statistics that are drawn from their exact distribution given the LD."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

from prsflow.core.errors import InputError
from prsflow.methods.base import MethodOptions
from prsflow.methods.bayes import Bayes
from prsflow.methods.bayesian.joint import fit_joint
from prsflow.methods.bayesian.joint_kernels import MAX_MEMBERS, run_joint_sweeps
from prsflow.methods.bayesian.joint_prior import VARIANCES, JointPrior
from prsflow.methods.context import GwasSource
from tests.methods.cohorts import compute_ld, create_mapped_genotypes, simulate_ld_counts

VARIANT_COUNT, CHROMOSOME_COUNT = 3000, 6


class Scenario:
    """Two traits whose causal variants are concentrated in an annotation."""

    def __init__(self, directory):
        counts = simulate_ld_counts(VARIANT_COUNT, 2000, seed=1, persistence=0.6)
        self.ld = compute_ld(directory, create_mapped_genotypes(counts, CHROMOSOME_COUNT))
        self.blocks = np.array([np.corrcoef(block) for block in np.split(counts, CHROMOSOME_COUNT)])
        self.factors = np.linalg.cholesky(self.blocks)
        self.annotation = np.arange(VARIANT_COUNT) % 200 < 20
        rng = np.random.default_rng(2)
        self.effects, self.unrelated_effects = (
            rng.normal(0, 0.05, VARIANT_COUNT) * (rng.random(VARIANT_COUNT) < probability)
            for probability in (np.where(self.annotation, 0.3, 0.01), 0.04)
        )
        self.noises = rng.normal(size=(2, VARIANT_COUNT))

    def create_member(self, effects, n, noise):
        z = np.sqrt(n) * multiply_blocks(self.blocks, effects) + multiply_blocks(self.factors, noise)
        standard_error = 1 / np.sqrt(n + z**2)
        columns = {"z": z, "beta": z * standard_error, "standard_error": standard_error, "n_effective": n}
        return pd.DataFrame(columns).rename_axis("variant_index").reset_index(), self.ld

    def fit(self, *other_members, annotations=None, threads=1):
        members = [self.create_member(self.effects, 2000, self.noises[0]), *other_members]
        return fit_joint(members, annotations, random=np.random.default_rng(1), threads=threads)

    def compute_r2(self, fit):
        weights = fit.weights[0].by_dosage[:, 1]
        product = multiply_blocks(self.blocks, weights)
        return (self.effects @ product) ** 2 / (weights @ product)


def multiply_blocks(blocks, vector):
    return (blocks @ vector.reshape(len(blocks), -1, 1)).ravel()


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    return Scenario(tmp_path_factory.mktemp("joint"))


@pytest.fixture(scope="module")
def single_r2(scenario):
    return scenario.compute_r2(scenario.fit())


def test_posterior_means_without_ld_equal_the_closed_form():
    z = np.array([[3, -1], [0.5, 0.2], [6, 5], [2.5, 0]], np.float32)
    sizes = np.array([[1, 2], [1, 2], [0.5, 1], [1, 0]])
    prior = JointPrior(
        sizes, np.array([0.3, 0.1]), np.array([[1, 0.6], [0.6, 1]]), np.zeros((4, 0), np.float32)
    )
    prior.error_correlation = np.array([[1, 0.3], [0.3, 1]])
    prior.log_odds[2:] = 1
    tables, mean_sums = prior.build_tables(), np.zeros(8)
    empty_band = np.zeros(0, np.int8)
    empty_band.flags.writeable = False
    run_joint_sweeps(
        *((empty_band,) * MAX_MEMBERS, np.zeros((8, 3), np.int64), np.ones(2)),
        *(np.where(sizes > 0, np.arange(8).reshape(4, 2), -1), z.ravel(), np.ones(8, np.float32)),
        *(prior.groups, prior.log_odds, tables.projections, tables.loadings, tables.variances),
        tables.log_determinants + np.log(prior.proportions).astype(np.float32),
        *(
            *np.zeros((2, 8), np.float32),
            mean_sums,
            np.zeros((4, 2), np.float32),
            1,
            np.random.default_rng(1),
        ),
    )
    for index, observed in enumerate(sizes > 0):
        shared, values = prior.covariance * np.sqrt(np.outer(sizes[index], sizes[index])), z[index, observed]
        patterns = [shared, shared * np.diag([1, 0]), shared * np.diag([0, 1])]
        components = np.array([0 * shared, *(v * pattern for pattern in patterns for v in VARIANCES)])
        components = components[:, observed][:, :, observed]
        totals = components + prior.error_correlation[np.ix_(observed, observed)]
        posterior = prior.proportions * [multivariate_normal.pdf(values, cov=total) for total in totals]
        posterior[0] *= np.exp(-prior.log_odds[index])
        expected = posterior @ (components @ np.linalg.inv(totals) @ values) / posterior.sum()
        np.testing.assert_allclose(mean_sums.reshape(4, 2)[index, observed], expected, rtol=0.01)


def test_negatively_correlated_trait_with_shared_samples_and_fewer_variants_helps(scenario, single_r2):
    statistics, ld = scenario.create_member(-scenario.effects, 6000, [0.4, np.sqrt(0.84)] @ scenario.noises)
    fit = scenario.fit((statistics[statistics["variant_index"] >= 500], ld))
    assert scenario.compute_r2(fit) > 1.05 * single_r2
    assert fit.genetic_correlations[1] < -0.8
    assert fit.error_correlations[1] == pytest.approx(0.4, abs=0.08)


@pytest.mark.studies
def test_unrelated_trait_and_null_annotations_cost_under_two_percent(scenario, single_r2):
    annotations = pd.DataFrame(np.random.default_rng(3).normal(size=(VARIANT_COUNT, 10))).assign(constant=1)
    member = scenario.create_member(scenario.unrelated_effects, 20_000, scenario.noises[1])
    fit = scenario.fit(member, annotations=annotations)
    assert scenario.compute_r2(fit) > 0.98 * single_r2
    assert fit.related_indices == [0]
    assert fit.enrichments["constant"] == 1


@pytest.mark.studies
def test_true_annotation_helps_and_threads_change_nothing(scenario, single_r2):
    annotations = pd.DataFrame({"coding": 1}, np.flatnonzero(scenario.annotation))
    fit, threaded_fit = (scenario.fit(annotations=annotations, threads=threads) for threads in (1, 3))
    assert scenario.compute_r2(fit) > 1.05 * single_r2
    assert fit.enrichments["coding"] > 10
    np.testing.assert_array_equal(fit.weights[0].by_dosage, threaded_fit.weights[0].by_dosage)


def test_gwas_without_valid_statistics_is_rejected(scenario):
    statistics, ld = scenario.create_member(scenario.effects, 2000, scenario.noises[1])
    with pytest.raises(InputError, match="GWAS 2 of `sumstats` has no variant"):
        scenario.fit((statistics.assign(n_effective=np.nan), ld))


@pytest.mark.studies
def test_method_uses_related_members_and_ignores_unrelated_ones(scenario):
    def create_source(effects, n, noise):
        return GwasSource(*scenario.create_member(effects, n, noise), None, 1, (), 1, label="other")

    def create_context(*related):
        gwas = replace(create_source(scenario.effects, 2000, scenario.noises[0]), related=related)
        return SimpleNamespace(get_training_gwas=lambda _: gwas, get_discovery_gwas=lambda _: gwas)

    method, options = Bayes(), MethodOptions()
    unrelated = create_source(scenario.unrelated_effects, 20_000, scenario.noises[1])
    weights, tables = method.fit(create_context(unrelated), "score", options)
    np.testing.assert_array_equal(
        weights.by_dosage, method.fit(create_context(), "score", options)[0].by_dosage
    )
    assert [diagnostic.code for diagnostic in tables.diagnostics] == ["unrelated_gwas"]
    context = create_context(create_source(-scenario.effects, 6000, scenario.noises[1]))
    (candidate,) = method.list_candidates(context, "score", options)
    assert candidate.refit().by_dosage[:, 1] @ scenario.effects > 0
