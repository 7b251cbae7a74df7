"""A trait's data as every model receives it, and the sets into which a cohort is split."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.stats.linalg import find_independent_columns
from prsflow.stats.outcomes import Outcome

DISCOVERY, TUNING, TARGET, EXCLUDED = "discovery", "tuning", "target", "left_out"


@dataclass(frozen=True)
class TraitData:
    """The samples that have a trait's outcome and all of its covariates.

    `sample_indices` ascend, and index both the cohort and the genotype file. `covariates` has no intercept.
    Samples with the same value in `families` are related. Models of the target set condition on the labels
    in `strata`, and use the positive sampling weights `sample_weights`.
    """

    name: str
    sample_indices: Integers
    outcome: Outcome
    covariates: Floats
    covariate_names: tuple[str, ...]
    families: Integers
    strata: Integers | None = None
    sample_weights: Floats | None = None

    def __len__(self) -> int:
        return len(self.sample_indices)

    @property
    def relative_weights(self) -> Floats:
        """`sample_weights` scaled to mean 1, so that their unit changes no result; ones if it is None."""
        if self.sample_weights is None or not len(self):
            return np.ones(len(self))
        return self.sample_weights / self.sample_weights.mean()

    def take(self, selection: Integers | Mask) -> Self:
        """Return a subset of the samples, without the covariates that are constant or collinear in it."""
        covariates = self.covariates[selection]
        columns = find_independent_columns(covariates)
        return replace(
            self,
            sample_indices=self.sample_indices[selection],
            outcome=self.outcome.take(selection),
            covariates=covariates[:, columns],
            covariate_names=tuple(self.covariate_names[column] for column in columns),
            families=self.families[selection],
            strata=None if self.strata is None else self.strata[selection],
            sample_weights=None if self.sample_weights is None else self.sample_weights[selection],
        )


@dataclass(frozen=True)
class TrainingTrait:
    """The only form in which code that fits or tunes weights receives a trait: it holds no target sample.

    `sets` gives the set of every sample in the cohort, and `pcs` their PCs.
    """

    data: TraitData
    sets: np.ndarray
    pcs: Floats | None = None

    def __post_init__(self) -> None:
        if not np.isin(self.sets[self.data.sample_indices], [DISCOVERY, TUNING]).all():
            raise ValueError(f"The training data of '{self.data.name}' contains held-out samples.")

    @property
    def discovery(self) -> TraitData:
        return self.data.take(self.sets[self.data.sample_indices] == DISCOVERY)

    @property
    def tuning(self) -> TraitData:
        return self.data.take(self.sets[self.data.sample_indices] == TUNING)
