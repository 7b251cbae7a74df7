"""Load a study's model.zip, and apply it to new samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd

from prsflow.core.diagnostics import format_diagnostics, print_messages
from prsflow.core.errors import InputError
from prsflow.core.parallel import count_available_cores
from prsflow.domain.settings import GenotypeOptions
from prsflow.prediction.files import predict_files, read_covariates
from prsflow.prediction.model import StoredModel, read_model


class Model:
    """The result of `load_model`.

    Attributes:
        scores: The trait and the name of each score, with each trait's headline score first.
    """

    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self.scores = [(score.trait, score.name) for score in stored.scores]

    def __repr__(self) -> str:
        return f"Model(scores={self.scores}, variants={len(self._stored.variants):,})"

    def predict(
        self,
        genotypes: str | Path | Sequence[str | Path],
        samples: pd.DataFrame | str | Path | None = None,
        *,
        id_column: str | None = None,
        genome_build: Literal["GRCh37", "GRCh38"] | None = None,
        chains: Sequence[str | Path] = (),
        fasta: str | Path | None = None,
        missing_calls: Literal["impute", "reference"] | None = None,
        min_coverage: float | None = None,
        threads: int | None = None,
    ) -> pd.DataFrame:
        """Predict every trait of the model, as `prsflow predict` does.

        Args:
            genotypes: A genotype file, a path with `{chrom}`, or several of these.
            samples: A table of covariates with a column of IDs. Without it, predictions are averaged over
                the covariates of the model's study.
            id_column: The column of IDs in `samples`, if its name is not a usual one.
            genome_build: The build of the genotypes. If it is not the model's, variants are lifted over.
            chains: Chain files for the liftover. Default: downloaded when needed.
            fasta: The reference genome, for sites that a sequencing VCF omits.
            missing_calls: "reference" for VCFs merged from variant-only files.
            min_coverage: The fraction of a score that a sample must have. Default: that of the study.
            threads: Default: all available cores. The result does not depend on it.

        Returns:
            A row per sample, trait and score, with the columns of `prsflow predict`.

        Example:
            >>> study = {"genotypes": "simulated/cohort.bed", "samples": "simulated/phenotypes.tsv"}
            >>> study |= {"traits": {"t2d": {"type": "binary"}}, "covariates": ["age", "sex"]}
            >>> study |= {"scores": {"published": {"weights": "simulated/published.txt.gz"}}}
            >>> result = prsflow.run_study(study | {"output": "results/t2d"})
            >>> model = prsflow.load_model("results/t2d/model.zip")
            >>> model.predict("simulated/cohort.bed", samples)["covariates"].iloc[0]
            'given'
        """
        if genome_build not in (None, "GRCh37", "GRCh38"):
            raise InputError(f"`genome_build` is GRCh37 or GRCh38, not '{genome_build}'.")
        stored = self._stored
        if min_coverage is not None:
            stored = replace(
                stored, scores=[replace(score, min_coverage=min_coverage) for score in stored.scores]
            )
        predictions = predict_files(
            stored,
            [str(genotypes)] if isinstance(genotypes, str | Path) else list(map(str, genotypes)),
            None if samples is None else read_covariates(samples, id_column),
            genome_build=genome_build,
            chains=[str(chains)] if isinstance(chains, str | Path) else list(map(str, chains)),
            options=GenotypeOptions(
                autosome_count=None, fasta=str(fasta) if fasta else None, missing_calls=missing_calls
            ),
            threads=threads or count_available_cores(),
        )
        print_messages(*format_diagnostics(predictions.diagnostics))
        return predictions.table


def load_model(path: str | Path) -> Model:
    """Read a model file. It holds only JSON and Parquet, so loading it runs no code.

    Args:
        path: A study's model.zip.

    Returns:
        A model, whose `predict` gives scores, percentiles and predictions for new samples.

    Example:
        >>> study = {"genotypes": "simulated/cohort.bed", "samples": "simulated/phenotypes.tsv"}
        >>> study |= {"traits": {"t2d": {"type": "binary"}}}
        >>> study |= {"scores": {"published": {"weights": "simulated/published.txt.gz"}}}
        >>> result = prsflow.run_study(study | {"output": "results/t2d"})
        >>> model = prsflow.load_model("results/t2d/model.zip")
        >>> table = model.predict("simulated/cohort.bed")
        >>> bool(45 < table["percentile"].mean() < 55)
        True
    """
    return Model(read_model(path))
