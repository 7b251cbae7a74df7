import numpy as np
import pyarrow as pa
import pytest

from prsflow.domain.genome import HUMAN


@pytest.mark.parametrize("container", [list, np.array, pa.array])
def test_chromosome_names_are_normalized(container):
    codes = {"chr1": 1, "01": 1, "CHR22": 22, "7.0": 7, "NC_000002.12": 2, "23": 23, "chrx": 23, "24": 24}
    codes |= {"PAR1": 25, "XY": 25, "chrM": 26, "26": 26, "0": 0, "": 0, "1_random": 0, "99": 0}
    assert HUMAN.encode_chromosomes(container(list(codes))).tolist() == list(codes.values())
    assert list(HUMAN.normalize_chromosomes(container([1, 23, 24, 25, 26]))) == ["1", "X", "Y", "XY", "MT"]


def test_autosomes_and_x_exclude_unplaced_and_pseudoautosomal_variants():
    names = ["0", "1", "22", "X", "XY"]
    assert HUMAN.is_autosome(names).tolist() == [False, True, True, False, False]
    assert HUMAN.is_x(names).tolist() == [False, False, False, True, False]


def test_long_range_ld_regions_include_both_ends():
    positions = [24_999_999, 25_000_000, 35_000_000, 35_000_001, 30_000_000]
    assert HUMAN.is_in_long_range_ld(list("66665"), positions).tolist() == [False, True, True, False, False]
