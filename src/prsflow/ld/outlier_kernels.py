"""Compare each z-score of a window with its prediction from the others."""

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_reduction
from prsflow.ld.kernels import CORRELATION_SCALE

EVIDENCE_COLUMNS = 10
MIN_RIDGE = 0.1
_MEDIAN_CHI_SQUARE = 0.455


@compile_reduction
def _extract_window(values: Integers, offsets: Integers, first_columns: Integers, rows: Integers) -> Floats:
    correlations = np.zeros((len(rows), len(rows)), np.float32)
    for index, row in enumerate(rows):
        stored, first_column = values[offsets[row] : offsets[row + 1]], first_columns[row]
        for other in range(len(rows)):
            column = np.uint64(rows[other] - first_column)
            if column < np.uint64(len(stored)):
                correlations[index, other] = np.float32(stored[column]) * np.float32(1 / CORRELATION_SCALE)
        correlations[index, index] = 1
    return correlations


@compile_reduction
def _sweep_pivots(correlations: Floats, ridge: float, is_inverted: bool) -> Floats:
    """Return (`correlations` + ridge I)^-1 by Gauss-Jordan elimination; it is empty if that is indefinite.

    Unless `is_inverted`, only the rows below each pivot are updated, which suffices for that test.
    """
    matrix, size = correlations.copy(), len(correlations)
    for index in range(size):
        matrix[index, index] += ridge
    for pivot in range(size):
        if not matrix[pivot, pivot] > 0:
            return matrix[:0]
        reciprocal, matrix[pivot, pivot] = np.float32(1) / matrix[pivot, pivot], 1
        pivot_row, start = matrix[pivot] * reciprocal, np.uint64(0 if is_inverted else pivot & -32)
        for index in range(0 if is_inverted else pivot + 1, size):
            factor, matrix[index, pivot] = matrix[index, pivot], 0
            for column in range(start, np.uint64(size)):
                matrix[index, column] -= factor * pivot_row[column]
        for column in range(size):
            matrix[pivot, column] = pivot_row[column]
    return matrix


@compile_reduction
def compute_evidence(
    values: Integers,
    offsets: Integers,
    first_columns: Integers,
    rows: Integers,
    z: Floats,
    ld_sample_count: int,
) -> Floats:
    """Return a row of evidence for each of a band's `rows`, given the `z` of the others.

    P = (R + ridge I)^-1 is the precision of z. A row has z, (P z) and P's diagonal. The rest is about effects
    at the variant and at its most influential neighbour: their 2 scores, the scores' 2 derivatives with
    respect to z, and the 3 elements of their information matrix. An effect adds a column of R to z, and R P
    is I - ridge P.
    """
    correlations, size = _extract_window(values, offsets, first_columns, rows), len(rows)
    # The sampling error of a correlation, times a large z, is further noise in the prediction.
    ridge = MIN_RIDGE + np.max(z**2) / ld_sample_count
    # A quantised and truncated band may be indefinite, so the ridge is raised until half of it would suffice.
    while not len(_sweep_pivots(correlations, ridge / 2, False)):
        ridge *= 2
    precision, residuals, diagonal = _sweep_pivots(correlations, ridge, True), np.empty(size), np.empty(size)
    for index in range(size):
        total = 0.0
        for other in range(size):
            total += precision[index, other] * z[other]
        residuals[index], diagonal[index] = total, precision[index, index]
    scale = 1 / np.sqrt(max(np.median(residuals**2 / diagonal) / _MEDIAN_CHI_SQUARE, 1))
    scores, leverages = scale * (z - ridge * residuals), 1 - ridge * diagonal
    evidence = np.empty((size, EVIDENCE_COLUMNS))
    for index in range(size):
        neighbor, max_influence = index, -1.0
        for other in range(size):
            influence = abs(precision[index, other] * scores[other])
            if other != index and influence > max_influence:
                neighbor, max_influence = other, influence
        derivative = (neighbor == index) - ridge * precision[index, neighbor]
        row = (
            *(scale * z[index], scale * residuals[index], diagonal[index]),
            *(scores[index], scores[neighbor], leverages[index], derivative),
            1 - ridge * leverages[index],
            correlations[index, neighbor] - ridge * derivative,
            1 - ridge * leverages[neighbor],
        )
        for column in range(EVIDENCE_COLUMNS):
            evidence[index, column] = row[column]
    return evidence
