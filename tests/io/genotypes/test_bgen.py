import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.core.errors import InputError
from prsflow.io.genotypes.opening import read_samples
from tests.io.genotypes.files import read_all, write_bgen

IDS = ["a", "b", "c"]
CALLS = [{"genotypes": np.eye(3)}]
NAN = np.nan


def write_samples(path, ids):
    path.write_text("ID_1 ID_2 missing sex\n0 0 0 D\n" + "".join(f"f {iid} 0 2\n" for iid in ids))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", [None, "zlib", "zstd"])
@pytest.mark.parametrize("bits", [1, 3, 8, 13, 16, 31, 32])
def test_probabilities_become_dosages_and_impute_info(tmp_path, compression, bits):
    steps = min(2**bits - 1, 2**31 - 1)
    random = np.random.default_rng(bits)
    probabilities = random.multinomial(steps, random.dirichlet([0.3, 0.2, 0.1], 101)) / steps
    probabilities[7] = NAN
    variant = {"genotypes": probabilities, "bit_depth": bits}
    genotypes, counts = read_all(
        write_bgen(tmp_path / "a.bgen", list(map(str, range(101))), [variant], compression)
    )
    mean, mean_square = probabilities @ [0, 1, 2], probabilities @ [0, 1, 4]
    frequency = np.nanmean(mean) / 2
    assert_allclose(counts[0], mean, atol=4e-5)
    info = 1 - np.nanmean(mean_square - mean**2) / (2 * frequency * (1 - frequency))
    assert_allclose(genotypes.variants["info"], info, atol=1e-5)


def test_phased_haplotypes_are_summed(tmp_path):
    second = np.array([[0, 0.2], [1, 0.6], [1, 1]])
    probabilities = np.stack([1 - second, second], axis=2).reshape(3, 4)
    genotypes, counts = read_all(
        write_bgen(tmp_path / "a.bgen", IDS, [{"genotypes": probabilities, "phased": True}])
    )
    assert_allclose(counts, [[0.2, 1.6, 2]], atol=1e-4)
    assert_allclose(genotypes.variants["info"], 1 - (0.16 + 0.24) / (3.8 * (1 - 3.8 / 6)), atol=1e-4)


@pytest.mark.parametrize(
    ("phased", "probabilities"),
    [
        (False, [[0.2, 0.8, NAN], [0, 1, 0], [0, 1, NAN]]),
        (True, [[0.2, 0.8, NAN, NAN], [1, 0, 0, 1], [0, 1, NAN, NAN]]),
    ],
)
def test_a_haploid_allele_counts_twice(tmp_path, phased, probabilities):
    variant = {
        "chrom": "X",
        "genotypes": np.array(probabilities),
        "ploidy": np.array([1, 2, 1]),
        "phased": phased,
    }
    genotypes, counts = read_all(write_bgen(tmp_path / "a.bgen", IDS, [variant]))
    assert_allclose(counts, [[1.6, 1, 2]], atol=1e-4)
    assert_allclose(genotypes.variants["info"], 1 - 0.16 / (2.8 * (1 - 2.8 / 4)), atol=1e-4)


@pytest.mark.parametrize(
    ("phased", "probabilities"),
    [
        (False, [[0, 0, 0, 0, 1, 0], [0, 0, 0.2, 0.8, 0, 0], [NAN] * 6]),
        (True, [[0, 1, 0, 0, 0, 1], [0.8, 0.2, 0, 0, 0.2, 0.8], [NAN] * 6]),
    ],
)
def test_each_allele_after_the_first_is_a_variant(tmp_path, phased, probabilities):
    variant = {"alleles": ["G", "A", "TT"], "genotypes": np.array(probabilities), "phased": phased}
    genotypes, counts = read_all(write_bgen(tmp_path / "a.bgen", IDS, [variant, *CALLS]))
    assert genotypes.variants["effect_allele"].tolist() == ["A", "TT", "A"]
    assert_allclose(counts, [[1, 0.4, NAN], [1, 0.8, NAN], [0, 1, 2]], atol=1e-4)


def test_a_variant_without_an_rsid_uses_its_variant_id(tmp_path):
    path = write_bgen(tmp_path / "a.bgen", IDS, [CALLS[0] | {"rsid": "."}])
    assert read_all(path)[0].variants["id"].tolist() == ["v1"]


@pytest.mark.parametrize("name", ["a_c1.sample", "a_c1_s3.sample", "a.sample"])
def test_samples_come_from_a_sample_file_with_a_related_stem(tmp_path, name):
    path = write_bgen(tmp_path / "a_c1.bgen", IDS, CALLS, embed=False)
    write_samples(tmp_path / "a_c10.sample", "klm")
    with pytest.raises(InputError, match=r"a_c1.sample is missing"):
        read_samples([path])
    write_samples(tmp_path / name, "xyz")
    assert read_samples([path]).to_numpy().tolist() == [["f", iid, 2] for iid in "xyz"]


def test_only_a_sample_file_with_the_same_stem_overrides_embedded_ids(tmp_path):
    path = write_bgen(tmp_path / "a_c1.bgen", IDS, CALLS)
    write_samples(tmp_path / "a.sample", "klm")
    assert_array_equal(read_samples([path])["IID"], IDS)
    write_samples(tmp_path / "a_c1.sample", "xyz")
    assert_array_equal(read_samples([path])["IID"], list("xyz"))


@pytest.mark.parametrize(("ids", "message"), [("cab", "in a different order"), ("ab", "3 samples, but")])
def test_an_inconsistent_sample_file_is_rejected(tmp_path, ids, message):
    write_samples(tmp_path / "a.sample", ids)
    with pytest.raises(InputError, match=message):
        read_samples([write_bgen(tmp_path / "a.bgen", IDS, CALLS)])


@pytest.mark.parametrize("compression", ["zlib", "zstd"])
def test_a_corrupt_record_error_names_the_variant(tmp_path, compression):
    path = write_bgen(tmp_path / "a.bgen", IDS, 2 * CALLS, compression)
    path.write_bytes(path.read_bytes()[:-30] + bytes(30 * [255]))
    with pytest.raises(InputError, match="variant rs2 cannot be decoded"):
        read_all(path)


@pytest.mark.parametrize(("offset", "cause"), [(5, "65,282 alleles"), (9, "too short for ploidy 63")])
def test_a_corrupt_allele_count_or_ploidy_is_rejected_before_enumerating_genotypes(tmp_path, offset, cause):
    variant = {"genotypes": np.eye(3)[:, :3], "ploidy": np.array([1, 2, 2])}
    variant["genotypes"][0, 2] = NAN
    path = write_bgen(tmp_path / "a.bgen", IDS, [variant], compression=None)
    data = bytearray(path.read_bytes())
    data[data.rindex(bytes([3, 0, 0, 0, 2, 0, 1, 2])) + offset] = 255
    path.write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_all(path)
