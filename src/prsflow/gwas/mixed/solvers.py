"""Linear algebra with I + ratio * K: by Krylov methods, or by factorisation in a small cohort."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import limit_blas_threads
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.intrinsics import LANES
from prsflow.gwas.mixed.relationship import Relatedness, RelationshipOperator

Operator = Callable[[Floats], Floats]

MAX_LANCZOS_STEPS = 60
MAX_CG_ITERATIONS = 500
# Above this relatedness, x'P x / x'x differs much between variants, so it is computed for each.
STRONG_RELATEDNESS = 1.0
MAX_DENSE_SAMPLES_IF_UNMAPPED = 16_384
MAX_DENSE_OPERATIONS = 3e11
AXIS_COUNT, POWER_ITERATIONS = 128, 2
CALIBRATION_VARIANTS, CALIBRATION_VARIANTS_IF_STRUCTURED = 10, 40
SOLUTION_TOLERANCE = 0.01
CALIBRATION_TOLERANCE = 0.05  # The error of a quadratic form is the square of that of the solution.


@dataclass(frozen=True)
class Quadrature:
    """Gauss quadrature rules: v' f(K) v is about `weights[j] @ f(nodes[j])` for starting vector j."""

    nodes: Floats
    weights: Floats


def iter_quadratures(multiply: Operator, vectors: Floats) -> Iterator[Quadrature]:
    """Yield more accurate rules, one per Lanczos step (Golub and Meurant 2010)."""
    norms = np.linalg.norm(vectors, axis=0)
    current, previous, off_diagonal = vectors / norms, np.zeros_like(vectors), np.zeros(len(norms))
    tridiagonal = np.zeros((len(norms), MAX_LANCZOS_STEPS + 1, MAX_LANCZOS_STEPS + 1))
    for step in range(MAX_LANCZOS_STEPS):
        product = multiply(current) - off_diagonal * previous
        tridiagonal[:, step, step] = diagonal = (current * product).sum(axis=0)
        nodes, eigenvectors = np.linalg.eigh(tridiagonal[:, : step + 1, : step + 1])
        yield Quadrature(np.maximum(nodes, 0), np.square(eigenvectors[:, 0] * norms[:, None]))
        product -= diagonal * current
        tridiagonal[:, step + 1, step] = off_diagonal = np.linalg.norm(product, axis=0)
        previous, current = current, product / np.maximum(off_diagonal, 1e-30)


def solve_groups(
    operator: RelationshipOperator,
    ratio: float,
    targets: Floats,
    variant_indices: Integers,
    *,
    initial: Floats | None,
    relatedness: Relatedness,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """Return P_c targets[:, c] for each group c, and x'P_c x / x'x by variant, for `variant_indices`.

    P_c is the inverse of I + `ratio` K without the group. `initial` approximates every solution.
    """
    sample_count, is_structured = len(targets), relatedness.is_above(STRONG_RELATEDNESS)
    column_count = operator.group_count * sample_count / 3 + len(variant_indices) + 2 * len(operator.scale)
    is_cheap = sample_count**2 * column_count <= MAX_DENSE_OPERATIONS
    # Without a map, a variant may be in LD with other groups, which no low-rank approximation describes.
    if is_cheap or (operator.has_unmapped_groups and sample_count <= MAX_DENSE_SAMPLES_IF_UNMAPPED):
        return _solve_dense(operator, ratio, targets, variant_indices)
    return _solve_iteratively(operator, ratio, targets, variant_indices, initial, is_structured, random)


def _solve_dense(
    operator: RelationshipOperator, ratio: float, targets: Floats, variant_indices: Integers
) -> tuple[Floats, Floats]:
    from scipy.linalg import cho_solve, cholesky, solve_triangular

    relationships, solutions = operator.to_dense(), np.empty_like(targets)
    precisions = np.full(len(operator.groups), np.nan, np.float32)
    with limit_blas_threads():  # Here, because scipy has just loaded a second BLAS.
        for group in range(operator.group_count):
            covariance = np.float32(ratio) * (relationships - operator.select_group(group).to_dense())
            covariance[np.diag_indices(len(targets))] += 1
            factor = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
            target = targets[:, group].astype(np.float32)
            solutions[:, group] = cho_solve((factor, True), target, check_finite=False)

            def compute_squares(counts: Floats, factor: Floats = factor) -> Floats:
                return np.square(solve_triangular(factor, counts.T, lower=True, check_finite=False)).sum(
                    axis=0
                )

            _store_precisions(operator, variant_indices, group, compute_squares, precisions)
    return operator.projection.apply(solutions), precisions


def _store_precisions(
    operator: RelationshipOperator,
    variant_indices: Integers,
    group: int,
    compute_forms: Operator,
    precisions: Floats,
) -> None:
    """Store x'P x / x'x for the variants of `group`. `compute_forms` gives x'P x of [variants, samples]."""
    indices = variant_indices[operator.groups[variant_indices] == group]

    def store_block(block: Block, chunk: slice) -> None:
        counts = operator.adjust_block(block)
        # The constant keeps a monomorphic variant finite.
        precisions[indices[chunk]] = (compute_forms(counts) + 1e-12) / (np.vecdot(counts, counts) + 1e-12)

    list(operator.genotypes.map_blocks(store_block, indices, operator.threads))


def _solve_iteratively(
    operator: RelationshipOperator,
    ratio: float,
    targets: Floats,
    variant_indices: Integers,
    initial: Floats | None,
    is_structured: bool,
    random: np.random.Generator,
) -> tuple[Floats, Floats]:
    """x'P x is that of a low-rank K, times a factor from exact solutions for a few variants.

    In a cohort without strong structure the rank is zero, as in GRAMMAR-Gamma (Svishcheva et al. 2012).
    """
    group_count = operator.group_count
    precisions = np.full(len(operator.groups), np.nan, np.float32)
    precisions[variant_indices] = 1
    precondition: Operator = np.copy
    if is_structured:
        precondition = _store_low_rank_precisions(operator, ratio, variant_indices, precisions, random)
    count = CALIBRATION_VARIANTS_IF_STRUCTURED if is_structured else CALIBRATION_VARIANTS
    # Columns up to the next multiple of LANES cost no further pass.
    count = min(count + -(count + group_count) % LANES, len(operator.variant_indices))
    indices = np.sort(random.choice(operator.variant_indices, count, replace=False))
    variants = operator.adjust_block(operator.genotypes.read(indices)).T.astype(np.float64)
    variants /= np.maximum(np.linalg.norm(variants, axis=0), 1e-3)
    column_groups = np.concatenate([np.arange(group_count), operator.groups[indices]])
    columns = np.hstack([targets, variants])
    start = precondition(columns)
    if initial is not None:
        start[:, :group_count] = initial[:, None]
    solutions = _run_conjugate_gradients(
        lambda values: values + ratio * operator.multiply(values, column_groups),
        precondition,
        columns,
        start,
        np.repeat([SOLUTION_TOLERANCE, CALIBRATION_TOLERANCE], [group_count, count]),
    )
    exact_forms = (variants * solutions[:, group_count:]).sum(axis=0)
    factor = exact_forms.sum() / (precisions[indices] @ np.square(variants).sum(axis=0))
    # The shrinkage grows with the number of variants that remain in the model.
    remaining = len(operator.variant_indices) - np.bincount(operator.variant_groups, minlength=group_count)
    precisions *= (factor ** (remaining / max(remaining[operator.groups[indices]].mean(), 1)))[
        operator.groups
    ]
    return solutions[:, :group_count], precisions


def _store_low_rank_precisions(
    operator: RelationshipOperator,
    ratio: float,
    variant_indices: Integers,
    precisions: Floats,
    random: np.random.Generator,
) -> Operator:
    """Store `precisions` under a Nyström approximation of each group's K, and return a preconditioner.

    Each group needs separate eigenvectors, because those of the complete K also describe the group's own LD.
    The preconditioner is that of Frangella, Tropp and Udell (2023).
    """
    count = min(AXIS_COUNT, operator.projection.degrees_of_freedom)
    product = operator.projection.apply(random.standard_normal((len(operator.sample_indices), count)))
    for _ in range(POWER_ITERATIONS + 1):
        axes = operator.projection.apply(np.linalg.qr(product)[0])
        product = operator.multiply(axes)
    for group in range(operator.group_count):
        values, vectors = _compute_nystroem_eigenpairs(
            axes, product - operator.select_group(group).multiply(axes)
        )
        loadings = (vectors * np.sqrt(ratio * values / (1 + ratio * values))).astype(np.float32)

        def compute_forms(counts: Floats, loadings: Floats = loadings) -> Floats:
            return np.vecdot(counts, counts) - np.square(counts @ loadings).sum(axis=1)

        _store_precisions(operator, variant_indices, group, compute_forms, precisions)
    values, vectors = _compute_nystroem_eigenpairs(axes, product)
    reductions = 1 - (1 + ratio * values.min()) / (1 + ratio * values)
    return lambda columns: columns - vectors @ (reductions[:, None] * (vectors.T @ columns))


def _compute_nystroem_eigenpairs(axes: Floats, product: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of Y (U'Y)^+ Y', for U = `axes` and Y = K U = `product`."""
    values, vectors = np.linalg.eigh(axes.T @ product)
    keep_mask = values > 1e-4
    left_vectors, singular_values, _ = np.linalg.svd(
        product @ (vectors[:, keep_mask] / np.sqrt(values[keep_mask])), full_matrices=False
    )
    return np.square(singular_values), left_vectors


def _run_conjugate_gradients(
    multiply: Operator, precondition: Operator, targets: Floats, initial: Floats, tolerances: Floats
) -> Floats:
    """Solve multiply(x) = targets, until each residual's norm is below its tolerance times that of x."""
    solution = initial.copy()
    residual = targets - multiply(solution)
    direction, previous_product = np.zeros_like(targets), np.ones(targets.shape[1])
    for _ in range(MAX_CG_ITERATIONS):
        if (np.linalg.norm(residual, axis=0) <= tolerances * np.linalg.norm(solution, axis=0)).all():
            return solution
        preconditioned = precondition(residual)
        product = (residual * preconditioned).sum(axis=0)
        direction = preconditioned + product / np.maximum(previous_product, 1e-300) * direction
        image = multiply(direction)
        step = product / np.maximum((direction * image).sum(axis=0), 1e-300)
        solution += step * direction
        residual -= step * image
        previous_product = product
    raise ArithmeticError(f"Conjugate gradients did not converge in {MAX_CG_ITERATIONS} iterations.")
