import pytest

from prsflow.config.loading import parse_study, read_config
from prsflow.core.errors import InputError

CONFIG = """# Größe
samples: größe.csv
seed: 10
qc: {maf: 0.010, hardy_weinberg: 1e-6}
covariates: ['250.10', 21003]
traits:
  height: {type: quantitative}
scores:
  mine: {column: prs}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")]
)
def test_encodings_and_line_ends_give_the_same_settings(tmp_path, encoding, newline):
    (tmp_path / "config.yaml").write_text(CONFIG, encoding=encoding, newline=newline)
    study = parse_study(read_config(tmp_path / "config.yaml"))
    assert (study.samples, study.covariates) == (["größe.csv"], ["250.10", "21003"])
    assert (study.seed, study.qc.maf, study.qc.hardy_weinberg) == (10, 0.01, 1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("'250.10'", "250.10", r"line 5: YAML reads 250\.10 as the number 250\.1\."),
        ("height", "010", "line 7: YAML reads 010 as the number 8"),
        ("column: prs", "column: 1_2", "line 9: YAML reads 1_2 as the number 12"),
        ("seed: 10", "seed: 010", "line 3: YAML reads 010 as the number 8"),
        ("seed: 10", "seed:\u00a010", "line 3 has a no-break space"),
        ("  height", "\theight", "line 7 has a tab"),
        ("seed: 10", "samples: other.csv", "line 3: 'samples' is given twice"),
    ],
)
def test_text_that_yaml_would_change_or_reject_is_located(tmp_path, old, new, message):
    (tmp_path / "config.yaml").write_text(CONFIG.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_config(tmp_path / "config.yaml")
