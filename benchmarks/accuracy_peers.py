"""LDpred2-auto, VIPRS and PRS-CSx, each run as its own process on the files in one directory."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.io.genotypes.bed import write_bed

CENTIMORGANS_PER_BASE = 1.2e-6


def _run_command(*command: object) -> None:
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{process.stdout[-2000:]}\n{process.stderr[-2000:]}")


def write_ld_genotypes(directory: Path, genotypes: Genotypes, variant_indices: Integers) -> None:
    """Write training.bed, with a genetic map."""
    write_bed(
        directory / "training.bed",
        genotypes.map_blocks(lambda block, _: block.to_calls(), variant_indices, 1),
    )
    variants = genotypes.variants.iloc[variant_indices]
    variants = variants.assign(cm=variants["position"] * CENTIMORGANS_PER_BASE)
    bim = variants[["chromosome", "id", "cm", "position", "effect_allele", "other_allele"]]
    bim.to_csv(directory / "training.bim", sep="\t", header=False, index=False)
    lines = [f"{sample_id}\t{sample_id}\t0\t0\t0\t-9\n" for sample_id in genotypes.samples["IID"]]
    (directory / "training.fam").write_text("".join(lines))


@dataclass(frozen=True)
class Peer:
    """LDpred2 and VIPRS take LD within 3 cM from all samples of training.bed in `directory`."""

    install_directory: Path
    directory: Path
    threads: int


class LDpred2(Peer):
    name = "LDpred2-auto"

    def _run_script(self, step: str, *arguments: object) -> None:
        script = Path(__file__).with_name("accuracy_ldpred2.R")
        program = self.install_directory / "bigsnpr/bin/Rscript"
        _run_command(program, script, step, self.directory, self.threads, *arguments)

    def compute_ld(self) -> None:
        self._run_script("ld")

    def fit_effects(self, statistics_path: Path, *, with_safeguards: bool = False) -> pd.Series:
        """Return the effects per allele, by variant ID. The safeguards are for LD from other samples."""
        self._run_script("fit", statistics_path, self.directory / "ldpred2.tsv", with_safeguards)
        return pd.read_csv(self.directory / "ldpred2.tsv", sep="\t", index_col="SNP")["BETA"]


class Viprs(Peer):
    name = "VIPRS"

    def compute_ld(self) -> None:
        files = ["--bfile", self.directory / "training", "--output-dir", self.directory / "viprs_ld"]
        settings = ["--estimator", "windowed", "--ld-window-cm", 3, "--storage-dtype", "int16"]
        _run_command(
            self.install_directory / "viprs/bin/mgp_compute_ld",
            *files,
            *settings,
            "--temp-dir",
            self.directory / "temp",
        )

    def fit_effects(self, statistics_path: Path) -> pd.Series:
        """Return the effects per allele, converted from VIPRS's effects of standardised genotypes."""
        script, weights_path = Path(__file__).with_name("accuracy_viprs.py"), self.directory / "viprs.tsv"
        _run_command(
            self.install_directory / "viprs/bin/python", script, self.directory, statistics_path, weights_path
        )
        fitted = pd.read_csv(weights_path, sep="\t", index_col="SNP")
        statistics = pd.read_csv(statistics_path, sep="\t", index_col="SNP").loc[fitted.index]
        sign = (fitted["A1"] == statistics["A1"]) * 2 - 1
        return sign * fitted["BETA"] * statistics["SE"]


class PrsCsx(Peer):
    """PRS-CSx as PyPI's prstools implements it, with the global shrinkage learned from the data."""

    name = "PRS-CSx"
    ITERATIONS = 1_000
    MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 150, 350

    def write_ld(self, panels: Mapping[str, tuple[Genotypes, Integers]]) -> None:
        """Write the LD blocks of each population's panel, at its variants."""
        names = {
            "chromosome": "CHR",
            "id": "SNP",
            "position": "BP",
            "effect_allele": "A1",
            "other_allele": "A2",
        }
        tables = []
        for population, (panel, variant_indices) in panels.items():
            directory = self.directory / f"ldblk_1kg_{population}"
            directory.mkdir(exist_ok=True)
            frequency = panel.compute_moments(variant_indices).frequency
            table = panel.variants.iloc[variant_indices][list(names)].rename(columns=names)
            table = table.assign(MAF=np.minimum(frequency, 1 - frequency)).set_axis(variant_indices)
            table.to_csv(directory / "snpinfo_1kg_hm3", sep="\t", index=False)
            tables.append(table.drop(columns="MAF"))
            for chromosome, variants in table.groupby("CHR", observed=True):
                correlations = np.corrcoef(panel.read(variants.index.to_numpy()).to_dense())
                arrays = {}
                for number, (start, stop) in enumerate(pairwise(self._find_boundaries(correlations)), 1):
                    arrays[f"blk_{number}/ldblk"] = correlations[start:stop, start:stop]
                    arrays[f"blk_{number}/snplist"] = variants["SNP"].to_numpy("S")[start:stop]
                np.savez(directory / f"ldblk_1kg_chr{chromosome}.npz", **arrays)
            converter = Path(__file__).with_name("accuracy_prscsx_ld.py")
            _run_command(self.install_directory / "prstools/bin/python", converter, directory)
        union = pd.concat(tables).sort_index().drop_duplicates()
        union.to_csv(self.directory / "snpinfo_mult_1kg_hm3", sep="\t", index=False)

    def _find_boundaries(self, correlations: Floats) -> list[int]:
        """Cut where the sum of r2 across the cut is least."""
        r2, boundaries = np.where(correlations**2 > 0.05, correlations**2, 0), [0]
        while (start := boundaries[-1]) + self.MAX_BLOCK_SIZE < len(r2):
            cuts = range(start + self.MIN_BLOCK_SIZE, start + self.MAX_BLOCK_SIZE)
            boundaries.append(min(cuts, key=lambda cut: r2[:cut, cut:].sum()))
        return [*boundaries, len(r2)]

    def fit_effects(self, statistics_paths: Mapping[str, Path], target: Path) -> pd.DataFrame:
        """Return the effects per allele, by variant ID and population."""
        files = ["--ref", self.directory / "snpinfo_mult_1kg_hm3", "--target", target]
        files += ["--sst", *statistics_paths.values(), "--pop", *statistics_paths]
        settings = ["--n_iter", self.ITERATIONS, "--n_jobs", self.threads, "--seed", 1, "--pred", "no"]
        program = self.install_directory / "prstools/bin/prst"
        _run_command(program, "prscsx2", *files, *settings, "--out", self.directory / "prscsx")
        table = pd.read_csv(
            self.directory / "prscsx_.prstweights.tsv", sep="\t", skiprows=[1], index_col="snp"
        )
        return table.filter(like="allele_weight").set_axis(list(statistics_paths), axis=1)
