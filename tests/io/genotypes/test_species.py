"""Chromosome names and numbers of species other than humans, and markers without a map."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from prsflow.core.errors import InputError
from prsflow.domain.genome import HUMAN
from prsflow.io.genotypes.paths import expand_paths
from tests.io.genotypes.files import draw_counts, read_all, write_genotypes, write_vcf


def write_loci(path, loci):
    write_genotypes(path, draw_counts(len(loci), 4))
    lines = [f"{name} {path.stem}{index} 0 {position} A G\n" for index, (name, position) in enumerate(loci)]
    path.with_suffix(".bim").write_text("".join(lines))
    return path


@pytest.mark.parametrize(
    ("loci", "expected_names"),
    [
        pytest.param([(1, 100), (23, 100), (29, 100), ("X", 5)], "1 23 29 X", id="cattle"),
        pytest.param([(23, 6e7), (24, 4e7), (25, 4e7), (26, 4e7)], "23 24 25 26", id="sheep"),
        pytest.param([(23, 5e7), (24, 4e7), ("X", 1.4e8)], "23 24 X", id="buffalo"),
        pytest.param(
            [(23, 4e7), *((25, 3e6 * step) for step in range(1, 11))], "23" + " 25" * 10, id="zebrafish"
        ),
        pytest.param([(14, 1.24e8), (18, 9e7), (23, 1.6e8)], "14 18 X", id="mouse"),
        pytest.param([("1A", 9), ("chr1B", 8e8), ("Un", 7)], "1A 1B 0", id="wheat"),
        pytest.param([("2L", 9), ("4", 9), ("X", 9)], "2L 4 X", id="fly"),
    ],
)
def test_a_nonhuman_genome_is_inferred(tmp_path, loci, expected_names):
    genotypes, _ = read_all(write_loci(tmp_path / "a.bed", loci))
    names, genome = genotypes.variants["chromosome"], genotypes.genome
    assert names.tolist() == expected_names.split()
    assert_array_equal(genome.is_autosome(names), names != "X")
    assert not genome.is_human
    assert not genome.long_range_ld_regions
    assert [diagnostic.code for diagnostic in genotypes.diagnostics] == ["genome_inferred"]


def test_human_data_with_other_contigs_stays_human(tmp_path):
    others = [("chr1_KI270706v1_random", 5), ("GL000192.1", 5), (0, 0), (99, 1), (2, 0), (1, 9e8)]
    loci = [*others, (23, 1.5e8), (24, 2e7), (25, 1e6), (26, 16_000), *((1, 1 + step) for step in range(5))]
    genotypes, _ = read_all(write_loci(tmp_path / "a.bed", loci))
    assert genotypes.genome == HUMAN
    assert genotypes.variants["chromosome"][:10].tolist() == [*"000001XY", "XY", "MT"]


def test_declared_autosomes_define_the_codes_of_x_and_mt(tmp_path):
    path = write_loci(tmp_path / "a.bed", [(23, 9), (26, 9), (27, 9), (30, 9)])
    assert read_all(path, autosome_count=26)[0].variants["chromosome"].tolist() == ["23", "26", "X", "MT"]
    with pytest.raises(InputError, match="`genome` declares 22 autosomes, but there is a chromosome 30"):
        read_all(path, autosome_count=22)


def test_ambiguous_numbering_requires_the_setting(tmp_path):
    path = write_loci(tmp_path / "a.bed", [(numeral, 6e7) for numeral in range(1, 25)])
    with pytest.raises(InputError, match=r"23 and 24 may be autosomes.*`genome`"):
        read_all(path)
    assert read_all(path, autosome_count=24)[0].variants["chromosome"].iloc[-1] == "24"


def test_the_genome_is_inferred_from_all_files_before_filtering(tmp_path):
    for name in ("23", "29"):
        write_vcf(tmp_path / f"c{name}.vcf", ["a"], [f"{name} 5 rs{name} G A . . . GT 0/1"])
    genotypes, _ = read_all(tmp_path / "c{chrom}.vcf", variant_filter=lambda table, _: table["id"] == "rs23")
    assert genotypes.variants["chromosome"].tolist() == ["23"]


def test_markers_without_a_map_are_eligible_and_keep_their_file_order(tmp_path):
    genotypes, _ = read_all(write_loci(tmp_path / "a.bed", [(0, 0), (2, 0), (0, 0), (2, 500), (0, 7)]))
    variants, genome = genotypes.variants, genotypes.genome
    assert variants["chromosome"].tolist() == list("02020")
    assert variants["position"].tolist() == [0, 0, 0, 500, 0]
    assert np.all(genome.is_eligible(variants) & genome.is_autosome(variants["chromosome"]))
    assert genome.impute_positions(variants).tolist() == [10_000, 10_500, 20_000, 500, 30_000]


@pytest.mark.parametrize("names", ["1A 1B 2A 10A", "Gm01 Gm02", "4 X 2L 2R", "28 29 Z"])
@pytest.mark.parametrize("pattern", ["c{chrom}.bed", "c{chrom}"])
def test_the_chromosome_placeholder_expands_to_any_names(tmp_path, names, pattern):
    paths = [tmp_path / f"c{name}.bed" for name in names.split()]
    for path in [*paths, tmp_path / "c4_filtered.bed"]:
        path.touch()
    assert expand_paths([str(tmp_path / pattern)]) == paths
