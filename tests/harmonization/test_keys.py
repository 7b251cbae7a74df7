import numpy as np
import pandas as pd
import pyarrow as pa

from prsflow.domain.genome import HUMAN
from prsflow.harmonization.keys import encode_ids, get_variant_index
from tests.harmonization.support import create_cohort


def test_variant_index_is_cached_per_data_frame():
    variants = create_cohort(5).variants
    assert get_variant_index(variants, HUMAN) is get_variant_index(variants, HUMAN)
    assert len(get_variant_index(variants[:2], HUMAN)) == 2


def test_id_keys_are_equal_only_for_equal_ids_ignoring_case():
    random = np.random.default_rng(0)
    ids = ["".join(random.choice(list("ac1:"), random.integers(1, 30))) for _ in range(3000)]
    keys = encode_ids(pa.array(["padding", *ids, *map(str.upper, ids)]).slice(1))
    assert np.array_equal(keys[:3000], keys[3000:])
    assert np.array_equal(pd.factorize(keys[:3000])[0], pd.factorize(np.array(ids))[0])
