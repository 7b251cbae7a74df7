"""Scores on Y and MT, which have one copy, although a block stores a haploid call as a homozygote."""

from typing import TYPE_CHECKING, Any

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask

if TYPE_CHECKING:  # Importing blocks loads numba.
    from prsflow.domain.genotypes.blocks import Block

MALE, FEMALE = 1, 2


def is_y(chromosomes: Any) -> Mask:
    """`chromosomes` is an array of canonical names."""
    return np.asarray(chromosomes == "Y", bool)


def is_haploid(chromosomes: Any) -> Mask:
    """Return True for Y and MT. As in PLINK 2, a male's X counts as two copies."""
    return is_y(chromosomes) | np.asarray(chromosomes == "MT", bool)


def to_haploid_weights(by_copies: Floats) -> Floats:
    """Convert the weights of 0, 1 and 2 copies to those of the stored dosages 0, 1 and 2 of a haploid call.

    A heterozygous call, such as a heteroplasmy, counts as half a copy.
    """
    weight_0, weight_1, _ = by_copies.T
    return np.column_stack([weight_0, (weight_0 + weight_1) / 2, weight_1])


def compute_scores_by_sex(
    block: Block, by_code: Floats, y_mask: Mask, sex: Integers, precise: bool = False
) -> Floats:
    """As `block.compute_scores`, but the variants in `y_mask` contribute nothing to a female.

    If the sex is unknown, a call on Y contributes, and a missing call does not.
    """
    if not y_mask.any():
        return block.compute_scores(by_code, precise)
    scores = block.compute_scores(by_code * ~y_mask[:, None, None], precise)
    y_block, is_missing_code = block.take(y_mask), (np.arange(4) == 3)[:, None]
    for code_mask, sample_mask in ((~is_missing_code, sex != FEMALE), (is_missing_code, sex == MALE)):
        scores[sample_mask] += y_block.compute_scores(by_code[y_mask] * code_mask, precise)[sample_mask]
    return scores
