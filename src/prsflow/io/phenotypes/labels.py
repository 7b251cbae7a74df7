"""Read the population labels of a reference panel."""

from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.errors import InputError
from prsflow.io.phenotypes.ids import find_column, find_id_column, format_examples
from prsflow.io.tables.cells import MISSING_TOKENS
from prsflow.io.tables.reading import read_text_table

MIN_POPULATION_SAMPLES = 10


def read_population_labels(path: str | Path, sample_ids: pd.Series) -> np.ndarray:
    """Return the `population` of each of `sample_ids`, or '' if the table has none for it."""
    table = read_text_table(path)
    names = list(table.columns)
    id_column, label_column = find_id_column(names), find_column(names, ["population"])
    if not id_column or not label_column:
        raise InputError(
            f"{path} (`reference.labels`) requires an ID column, such as IID, and the column `population`. "
            f"Its columns are: {', '.join(names[:20])}."
        )
    table = table[
        ~table[label_column].fillna("").str.lower().isin([token.lower() for token in MISSING_TOKENS])
    ]
    table = table[[id_column, label_column]].drop_duplicates()
    if (duplicate_mask := table[id_column].duplicated()).any():
        examples = format_examples(table[id_column][duplicate_mask].tolist())
        raise InputError(f"{path} gives {examples} more than one population. Keep one row per sample.")
    labels = table.set_index(id_column)[label_column].reindex(sample_ids).fillna("")
    if not (labels[labels != ""].value_counts() >= MIN_POPULATION_SAMPLES).any():
        raise InputError(
            f"{path} (`reference.labels`) has no population with {MIN_POPULATION_SAMPLES} samples of the "
            f"reference's genotypes, whose IDs look like '{sample_ids.iloc[0]}'. "
            f"List those IDs in '{id_column}'."
        )
    return labels.to_numpy(object)
