import numpy as np
import pytest

from prsflow.gwas.kernels import evaluate_likelihood
from prsflow.gwas.null_model import fit_null_model
from tests.gwas.cohorts import impute_mean, simulate_study


@pytest.mark.parametrize("sample_count", [50, 2500])
@pytest.mark.parametrize("family_name", ["binary", "survival"])
def test_the_kernel_gives_the_reference_likelihood_and_its_derivatives(family_name, sample_count):
    counts, trait = simulate_study(family_name, seed=sample_count, sample_count=sample_count, variant_count=8)
    counts, trait = impute_mean(counts).astype(np.float32), trait.take(np.arange(sample_count) % 7 > 0)
    model, rng = fit_null_model(trait), np.random.default_rng(0)
    adjustments, coefficients = rng.normal(size=(8, 4)), rng.normal(0, 0.5, (8, 5))
    active, values, (gradients, hessians) = np.array([6, 1, 3]), np.zeros(3), np.zeros((2, 3, 5))
    null_terms = model.sample_indices, model.basis, model.expected, model.cox_data
    evaluate_likelihood(counts, *null_terms, active, adjustments, coefficients, values, gradients, hessians)

    likelihood, ones = model.likelihood, np.ones((1, len(trait)))
    for index, variant in enumerate(active):
        design = np.vstack(
            [counts[variant, trait.sample_indices] + adjustments[variant] @ model.basis, model.basis]
        )
        shift = coefficients[variant] @ design
        predictor = model.fit.linear_predictor + shift
        log_ratio = likelihood.compute_log_likelihood(predictor[None], ones)[0] - model.fit.log_likelihood
        change = model.residuals - likelihood.compute_residuals(predictor[None], ones)[0]
        assert values[index] - model.kernel_offset == pytest.approx(
            model.residuals @ shift - log_ratio, rel=1e-5
        )
        np.testing.assert_allclose(gradients[index], design @ change, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(
            hessians[index], likelihood.compute_information(predictor, ones[0], design)[0], atol=1e-3
        )
