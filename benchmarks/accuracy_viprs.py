"""Fit VIPRS to all chromosomes at once, in its own environment: accuracy_viprs.py DIR STATISTICS WEIGHTS.

This uses the Python interface because `viprs_fit --genomewide` 0.1.5 fails while writing its results.
"""

import sys

from magenpy import GWADataLoader
from viprs import VIPRS

directory, statistics_path, weights_path = sys.argv[1:]
data = GWADataLoader(
    ld_store_files=f"{directory}/viprs_ld/chr_*", sumstats_files=statistics_path, temp_dir=f"{directory}/temp"
)
VIPRS(data).fit(disable_pbar=True).to_table().to_csv(weights_path, sep="\t", index=False)
