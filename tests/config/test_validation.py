from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.config.loading import parse_study
from prsflow.config.validation import check_study
from prsflow.io.genotypes import bed
from tests.io.genotypes.files import draw_counts, write_genotypes


def test_plink_genotypes_are_opened_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_genotypes(Path("a.bed"), draw_counts(60, 400))
    heights = np.random.default_rng(0).normal(size=400)
    pd.DataFrame({"IID": [f"p{index}" for index in range(400)], "height": heights}).to_csv(
        "a.csv", index=False
    )
    Path("weights.txt").write_text("rsID effect_allele effect_weight\nrs1 A 1\nrs2 A 2\n")
    config = {
        "genotypes": "a.bed",
        "samples": "a.csv",
        "traits": {"height": {"type": "quantitative"}},
        "scores": {"published": {"weights": "weights.txt"}, "fitted": {"method": "bayes"}},
    }
    opened_paths, open_file = [], bed.open_file
    monkeypatch.setattr(bed, "open_file", lambda path: opened_paths.append(path) or open_file(path))
    check_study(parse_study(config, "config"))
    assert len(opened_paths) == 1
