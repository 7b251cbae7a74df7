"""Greedy clumping on bit planes, with the r2 of maximum-likelihood haplotype frequencies."""

import numpy as np

from prsflow.core.arrays import Integers, Mask
from prsflow.core.jit import compile_kernel
from prsflow.domain.genotypes.intrinsics import count_set_bits


@compile_kernel
def _solve_phase(a: float, b: float, c: float, d: float, unphased: float) -> float:
    """Return the fraction x of all haplotypes that are AB within double heterozygotes (Gaunt et al. 2007).

    a, b, c, d are the fractions known to be AB, Ab, aB and ab; `unphased` is half of the remainder. The
    likelihood is stationary where (a + x)(d + x)(unphased - x) = x (b + unphased - x)(c + unphased - x).
    """
    quadratic = (a + d - b - c - 3 * unphased) / 2
    linear = (a * d - unphased * (a + d) + (b + unphased) * (c + unphased)) / 2
    q = (quadratic**2 - 3 * linear) / 9
    r = (2 * quadratic**3 - 9 * quadratic * linear - 13.5 * a * d * unphased) / 54
    if r * r >= q**3:
        root = -np.copysign(np.cbrt(abs(r) + np.sqrt(r * r - q**3)), r)
        return min(max(root + (q / root if root else 0.0) - quadratic / 3, 0.0), unphased)
    best, max_likelihood, angle = 0.0, -np.inf, np.arccos(r / np.sqrt(q**3))
    for branch in range(3):
        x = -2 * np.sqrt(q) * np.cos((angle + 2 * np.pi * branch) / 3) - quadratic / 3
        x = min(max(x, 0.0), unphased)
        y, epsilon = unphased - x, 1e-300
        likelihood = a * np.log(a + x + epsilon) + d * np.log(d + x + epsilon)
        likelihood += b * np.log(b + y + epsilon) + c * np.log(c + y + epsilon)
        likelihood += unphased * np.log((a + x) * (d + x) + (b + y) * (c + y) + epsilon)
        if likelihood > max_likelihood:
            best, max_likelihood = x, likelihood
    return best


@compile_kernel
def compute_haplotype_r2(first: Integers, second: Integers) -> float:
    """Return r2 among the samples called at both variants.

    A variant's two planes mark the carriers of the counted allele (A, or B for `second`) and of the other.
    """
    a = b = c = d = unphased = np.int64(0)
    for word in range(first.shape[1]):
        alt_a, ref_a, alt_b, ref_b = first[0, word], first[1, word], second[0, word], second[1, word]
        double_heterozygous = alt_a & ref_a & alt_b & ref_b
        unphased += np.int64(count_set_bits(double_heterozygous))
        a += np.int64(count_set_bits(alt_a & alt_b)) + np.int64(
            count_set_bits(alt_a & alt_b & ~(ref_a | ref_b))
        )
        b += np.int64(count_set_bits(alt_a & ref_b)) + np.int64(
            count_set_bits(alt_a & ref_b & ~(ref_a | alt_b))
        )
        c += np.int64(count_set_bits(ref_a & alt_b)) + np.int64(
            count_set_bits(ref_a & alt_b & ~(alt_a | ref_b))
        )
        d += np.int64(count_set_bits(ref_a & ref_b)) + np.int64(
            count_set_bits(ref_a & ref_b & ~(alt_a | alt_b))
        )
    if min(a + b, c + d, a + c, b + d) == 0:
        return 0.0
    # Each of the four sums has counted every double heterozygote once.
    scale = 1 / (a + b + c + d - 2 * unphased)
    p_a, p_b = (a + b - unphased) * scale, (a + c - unphased) * scale
    p_ab = (a - unphased) * scale
    if unphased:
        p_ab += _solve_phase(
            p_ab, (b - unphased) * scale, (c - unphased) * scale, (d - unphased) * scale, unphased * scale
        )
    return (p_ab - p_a * p_b) ** 2 / (p_a * (1 - p_a) * p_b * (1 - p_b))


@compile_kernel
def clump_variants(
    planes: Integers,
    position: Integers,
    ranked_indices: Integers,
    window: int,
    r2: float,
    free_mask: Mask,
    lead_mask: Mask,
) -> None:
    """Visit `ranked_indices` in order. A free variant becomes a lead, and claims its neighbours in LD."""
    for lead in ranked_indices:
        if not free_mask[lead]:
            continue
        lead_mask[lead], free_mask[lead] = True, False
        for step in (-1, 1):
            neighbor = lead + step
            while 0 <= neighbor < len(free_mask) and abs(position[neighbor] - position[lead]) < window:
                if free_mask[neighbor] and compute_haplotype_r2(planes[lead], planes[neighbor]) >= r2:
                    free_mask[neighbor] = False
                neighbor += step
