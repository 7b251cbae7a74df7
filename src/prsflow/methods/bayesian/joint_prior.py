"""The mixture prior of a joint fit, learned from the conditional z-scores during sampling.

A variant's effects on the z-scores of K GWAS are 0, or are N(0, v G S G), or are non-zero in one GWAS k with
variance v (G S G)[k, k]. Here v is one of `VARIANCES`, S is the learned covariance, and the diagonal G holds
the variant's relative sample size and heterozygosity. The errors have the learned correlation P. Annotations
add to the log odds of a non-zero effect. The patterns follow mash (Urbut et al. 2019), and the annotation
model SBayesRC (Zheng et al. 2024).
"""

from dataclasses import dataclass

import numpy as np

from prsflow.core.arrays import Floats, Integers

VARIANCES = 0.25 * 4.5 ** np.arange(8)
MAX_GROUPS = 2_000
MIN_SUBSAMPLE_SIZE = 8_000
EM_ITERATIONS = 10
PSEUDO_COUNT = 0.02
COVARIANCE_PSEUDO_COUNT = 2.0
COVARIANCE_STEP = 2.0
DAMPING = 0.2
MIN_ERROR_EIGENVALUE = 0.1
MAX_LOG_ODDS = 6.0


@dataclass(frozen=True)
class PriorTables:
    """By group, in 2K directions: K that diagonalise the shared pattern, then one per GWAS.

    With y = `projections` z, the coordinate in direction d has, in component c, the posterior variance
    s = `variances[d, c]` and the mean s y[d]. The effects are the coordinates times `loadings`. The log
    likelihood ratio is `log_determinants[c]` + sum(s y^2) / 2. Component 0 has no effect. The
    columns of `rotations` are the shared directions, in the basis in which S is the identity.
    """

    projections: Floats
    loadings: Floats
    variances: Floats
    log_determinants: Floats
    rotations: Floats


class JointPrior:
    """`relative_sizes` is [variants, K]: the prior variance of a z-score's effect, relative to the median.

    It is 0 without a statistic. `mean_variances` estimates each GWAS's mean squared effect on z.
    """

    def __init__(
        self, relative_sizes: Floats, mean_variances: Floats, correlation: Floats, annotations: Floats
    ) -> None:
        member_count = relative_sizes.shape[1]
        self.groups, self.group_scales = _group_variants(relative_sizes)
        max_variance = float(mean_variances.max())
        scales = np.sqrt(mean_variances / max_variance)
        self.covariance = correlation * np.outer(scales, scales)
        self.error_correlation = np.eye(member_count)
        # With one GWAS, the shared pattern is the only one.
        self.pattern_count = member_count + 1 if member_count > 1 else 1
        weights = np.where(64 * max(max_variance, 1) < VARIANCES, 1e-2, 1.0) / VARIANCES
        weights *= min(max_variance / float(weights @ VARIANCES), 0.9 / float(weights.sum()))
        proportions = np.concatenate([weights, np.tile(0.1 * weights / member_count, self.pattern_count - 1)])
        self.proportions = np.r_[1 - weights.sum(), proportions] / (1 + proportions.sum() - weights.sum())
        self.annotations = annotations
        self.coefficients = np.zeros(annotations.shape[1])
        self.log_odds = np.zeros(len(annotations), np.float32)

    def build_tables(self) -> PriorTables:
        observed = self.group_scales > 0
        pair_mask = observed[:, :, None] & observed[:, None]
        identity = np.eye(observed.shape[1])
        error_precision = np.linalg.inv(np.where(pair_mask, self.error_correlation, identity)) * pair_mask
        factor = self.group_scales[:, :, None] * np.linalg.cholesky(self.covariance)
        rotations = np.linalg.eigh(factor.mT @ error_precision @ factor)[1]
        loadings = (factor @ rotations).mT
        patterns = np.zeros(len(identity), int)
        if self.pattern_count > 1:
            single_loadings = identity * self.group_scales[:, None] * np.sqrt(self.covariance.diagonal())
            loadings = np.concatenate([loadings, single_loadings], axis=1)
            patterns = np.r_[patterns, 1 + np.arange(len(identity))]
        projections = loadings @ error_precision
        information = (projections * loadings).sum(axis=2, keepdims=True)
        prior_variances = np.kron(patterns[:, None] == np.arange(self.pattern_count), VARIANCES)
        prior_variances = np.pad(prior_variances, ((0, 0), (1, 0)))
        log_determinants = -0.5 * np.log1p(prior_variances * information).sum(axis=1)
        arrays = (
            projections,
            loadings,
            prior_variances / (1 + prior_variances * information),
            log_determinants,
            rotations,
        )
        return PriorTables(*(np.ascontiguousarray(array, np.float32) for array in arrays))

    def update(self, tables: PriorTables, conditional_z: Floats, rng: np.random.Generator) -> None:
        """Move towards the prior that best explains `conditional_z`, which is effects plus unit noise."""
        indices, weights = _draw_subsample(conditional_z, rng)
        groups = self.groups[indices]
        projected = np.einsum("vdk,vk->vd", tables.projections[groups], conditional_z[indices])
        variances = tables.variances[groups]
        log_likelihood = tables.log_determinants[groups] + 0.5 * (projected[:, None] ** 2 @ variances)[:, 0]
        likelihood = np.exp(np.maximum(log_likelihood - log_likelihood.max(axis=1, keepdims=True), -40))
        null_factors = np.exp(-self.log_odds[indices])
        likelihood[:, 0] *= null_factors
        self._update_proportions(likelihood, weights, null_factors)
        posterior = likelihood * self.proportions.astype(np.float32)
        posterior /= posterior.sum(axis=1, keepdims=True)
        if self.coefficients.size:
            prior_null = self.proportions[0] * null_factors / (1 + self.proportions[0] * (null_factors - 1))
            self._update_coefficients(self.annotations[indices], prior_null - posterior[:, 0], weights)
        if self.pattern_count > 1:
            self._update_covariance(tables, groups, projected, variances, posterior * weights[:, None])

    def _update_proportions(self, likelihood: Floats, weights: Floats, null_factors: Floats) -> None:
        """Take several EM steps. Convergence would overshoot, as variants in LD carry the same signal."""
        for _ in range(EM_ITERATIONS):
            proportions = self.proportions.astype(np.float32)
            counts = proportions * ((weights / (likelihood @ proportions)) @ likelihood) + PSEUDO_COUNT
            normalized_weights = weights / (1 + proportions[0] * (null_factors - 1))
            exposures = np.full(len(counts), normalized_weights.sum())
            exposures[0] = normalized_weights @ null_factors
            self.proportions = counts / exposures / (counts / exposures).sum()

    def _update_coefficients(self, annotations: Floats, scores: Floats, weights: Floats) -> None:
        """Take a damped Fisher-scoring step under a minimax concave penalty, which zeroes weak terms."""
        information_weights = weights * scores**2
        # Centring profiles out the intercept, which `proportions` holds.
        centered = annotations - information_weights @ annotations / information_weights.sum()
        information = centered.T @ (centered * information_weights[:, None]) + np.eye(annotations.shape[1])
        gradient = (weights * scores) @ centered - self.coefficients
        threshold = np.sqrt(2 + 2 * np.log(len(gradient)))
        target = self.coefficients.copy()
        for index in np.tile(np.arange(len(target)), 3):
            root = np.sqrt(information[index, index])
            z = (
                target[index] * root
                + (gradient[index] - information[index] @ (target - self.coefficients)) / root
            )
            target[index] = np.sign(z) * np.clip(2 * (abs(z) - threshold), 0, abs(z)) / root
        self.coefficients += DAMPING * (target - self.coefficients)
        self.log_odds = np.clip(
            self.annotations @ self.coefficients.astype(np.float32), -MAX_LOG_ODDS, MAX_LOG_ODDS
        )

    def _update_covariance(
        self, tables: PriorTables, groups: Integers, projected: Floats, variances: Floats, posterior: Floats
    ) -> None:
        """Take a multiplicative step on the likelihood of the shared pattern.

        The gradient with respect to S is (A - B) / 2, where A and B are the observed and expected sums of
        v G V^-1 z z' V^-1 G, and V = P + v G S G. In the coordinates of `tables`, both are cheap.
        """
        member_count, shared = len(self.covariance), slice(1, 1 + len(VARIANCES))
        posterior, projected = posterior[:, shared], projected[:, :member_count]
        ratios = variances[:, :member_count, shared] / VARIANCES.astype(np.float32)
        information = (tables.projections * tables.loadings).sum(axis=2)[groups, :member_count]
        weighted = ratios * (posterior * VARIANCES.astype(np.float32))[:, None]
        observed = (weighted @ ratios.mT) * projected[:, :, None] * projected[:, None]
        expected = weighted.sum(axis=2) * information
        # Rotate from each group's directions to the common basis in which S is the identity.
        factor = np.linalg.cholesky(self.covariance)
        rotations = tables.rotations[groups]
        ridge = COVARIANCE_PSEUDO_COUNT * np.eye(member_count)
        observed_sum = (rotations @ observed @ rotations.mT).sum(axis=0, dtype=float) + ridge
        expected_sum = (rotations * expected[:, None] @ rotations.mT).sum(axis=0, dtype=float) + ridge
        whitening = _raise_matrix(expected_sum, -0.5)
        step = _raise_matrix(whitening @ observed_sum @ whitening, COVARIANCE_STEP / 2)
        covariance = factor @ step @ factor.T
        scales = np.sqrt(covariance.diagonal())
        correlation = _limit_correlation(covariance / np.outer(scales, scales), 0.02)
        scales = np.maximum(scales / scales.max(), 0.01)  # The proportions absorb the common scale.
        self.covariance = correlation * np.outer(scales, scales)

    def update_error_correlation(self, residuals: Floats) -> None:
        """Estimate P from `residuals`: [variants, K] z-scores minus all fitted effects, 0 if unobserved."""
        squares = np.maximum((residuals**2).T @ (residuals != 0), 1e-9)
        correlation = residuals.T @ residuals / np.sqrt(squares * squares.T)
        np.fill_diagonal(correlation, 1)
        self.error_correlation += (
            2 * DAMPING * (_limit_correlation(correlation, MIN_ERROR_EIGENVALUE) - self.error_correlation)
        )


def _group_variants(relative_sizes: Floats) -> tuple[Integers, Floats]:
    """Return each variant's group and each group's G. Bins widen until there are at most `MAX_GROUPS`."""
    log_sizes = np.log2(np.maximum(relative_sizes, 1e-9)).clip(-6, 3)
    for width in (1, 2, 4, 16):
        bins = np.where(relative_sizes > 0, 7 + np.rint(log_sizes / width), 0).astype(np.int64)
        _, groups, counts = np.unique(
            bins @ 16 ** np.arange(bins.shape[1]), return_inverse=True, return_counts=True
        )
        if len(counts) <= MAX_GROUPS:
            break
    return groups, np.sqrt(
        np.column_stack([np.bincount(groups, sizes) / counts for sizes in relative_sizes.T])
    )


def _draw_subsample(conditional_z: Floats, rng: np.random.Generator) -> tuple[Integers, Floats]:
    """Return an importance sample of the variants that favours large z-scores, with its weights."""
    importance = np.minimum(1 + (conditional_z**2).sum(axis=1), 20 + conditional_z.shape[1]) ** 2
    probabilities = importance * (max(MIN_SUBSAMPLE_SIZE, len(importance) / 20) / importance.sum())
    if len(importance) <= MIN_SUBSAMPLE_SIZE:
        probabilities[:] = 1
    indices = np.flatnonzero(rng.random(len(importance)) < probabilities)
    return indices, 1 / np.minimum(probabilities[indices], 1)


def _raise_matrix(matrix: Floats, exponent: float) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * eigenvalues**exponent @ eigenvectors.T


def _limit_correlation(correlation: Floats, min_eigenvalue: float) -> Floats:
    """Shrink `correlation` towards the identity until no eigenvalue is below `min_eigenvalue`."""
    smallest = np.linalg.eigvalsh(correlation)[0]
    if smallest >= min_eigenvalue:
        return correlation
    identity = np.eye(len(correlation))
    return identity + (correlation - identity) * (1 - min_eigenvalue) / (1 - smallest)
