import pandas as pd
import pytest

from prsflow.domain.results import ResultTables
from prsflow.stats.outcome_families import BINARY, get_family


def test_a_mistyped_table_or_column_is_an_error():
    assert "estimate" in ResultTables()["metrics"].columns
    with pytest.raises(KeyError, match="Did you mean 'metrics'"):
        ResultTables()["metric"]
    with pytest.raises(KeyError, match="metric"):
        ResultTables(metric=pd.DataFrame())
    with pytest.raises(KeyError, match="estimates"):
        ResultTables(metrics=pd.DataFrame({"estimates": [1]}))


def test_an_unhandled_trait_type_is_an_error():
    with pytest.raises(NotImplementedError, match="survival"):
        BINARY.select(quantitative=1, binary=2)
    with pytest.raises(KeyError):
        get_family("ordinal")
