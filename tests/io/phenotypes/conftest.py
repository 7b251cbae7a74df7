import numpy as np
import pandas as pd
import pytest

from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.io.phenotypes.reading import read_phenotypes


@pytest.fixture
def cohort():
    """A valid table of 60 samples."""
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "IID": [f"{index:03d}" for index in range(60)],
            "age": rng.integers(40, 70, 60),
            "sex": rng.choice(["female", "male"], 60),
            "height": rng.normal(170, 9, 60).round(1),
            "t2d": (np.arange(60) % 3 == 0).astype(int),
            "years": rng.uniform(1, 15, 60).round(2),
            "prs": rng.normal(size=60).round(4),
        }
    )


@pytest.fixture
def join_tables(tmp_path):
    """Write tables as table1.csv, table2.csv... and lists of IDs as files, and read them as a study."""

    def read_tables(*tables, genotyped_ids=None, families=None, **settings):
        paths = [str(tmp_path / f"table{index + 1}.csv") for index in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            table.to_csv(path, index=False)
        for key in {"keep", "remove"} & settings.keys():
            (tmp_path / f"{key}.txt").write_text("\n".join(settings[key]))
            settings[key] = str(tmp_path / f"{key}.txt")
        genotyped_samples = (
            None
            if genotyped_ids is None
            else pd.DataFrame({"FID": families or "0", "IID": list(genotyped_ids)})
        )
        study = Study(
            samples=paths,
            genotypes=[] if genotyped_ids is None else "cohort.bed",
            **{"traits": {"height": {"type": "quantitative"}}, **settings},
        )
        return read_phenotypes(study.phenotype_settings, genotyped_samples)

    return read_tables


@pytest.fixture
def get_error_message(join_tables):
    def get_message(*tables, **settings):
        with pytest.raises(InputError) as error:
            join_tables(*tables, **settings)
        return str(error.value)

    return get_message
