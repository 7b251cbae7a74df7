"""The joined sample tables: all data of the cohort except its genotypes."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.results import ResultTables
from prsflow.domain.traits import TraitData
from prsflow.io.phenotypes.columns import Factor
from prsflow.io.phenotypes.covariates import Covariate, build_design_matrix
from prsflow.stats.outcomes import Outcome


@dataclass(frozen=True)
class PhenotypeTable:
    """Every array has one entry per row of `samples` (FID, IID). A missing value is NaN, or '' in text.

    `exclusion_reasons` is '' for an included sample; every value of an excluded sample is missing. Samples
    with the same value in `declared_families` are linked by FID. `complete_masks` marks, by trait, the
    samples that have the outcome and every other column of that trait.

    The fields after `tables` have a key only for the traits that use them. `outcomes` are untransformed.
    """

    samples: pd.DataFrame
    exclusion_reasons: np.ndarray
    declared_families: Integers
    outcomes: dict[str, Outcome]
    covariates: dict[str, dict[str, Covariate]]
    complete_masks: dict[str, Mask]
    scores: dict[str, Floats]
    groups: dict[str, np.ndarray]
    sets: np.ndarray | None
    tables: ResultTables
    strata: dict[str, Integers] = field(default_factory=dict)
    strata_columns: dict[str, str] = field(default_factory=dict)
    sample_weights: dict[str, Floats] = field(default_factory=dict)
    baseline_risks: dict[str, Floats] = field(default_factory=dict)
    transforms: dict[str, str] = field(default_factory=dict)

    def get_covariate_values(self, trait: str, sample_indices: Integers) -> dict[str, np.ndarray]:
        """Return each covariate before coding: floats, or the labels of a factor as objects."""
        return {
            name: (values.to_labels() if isinstance(values, Factor) else values)[sample_indices]
            for name, values in self.covariates[trait].items()
        }

    def build_trait_data(
        self, trait: str, families: Integers, pcs: Floats | None, sample_mask: Mask
    ) -> TraitData:
        """Return the complete samples in `sample_mask`, with factors dummy-coded and `pcs` appended.

        The outcome is transformed within these samples, so no other sample's outcome affects it.
        """
        pcs = np.empty((len(self.samples), 0)) if pcs is None else pcs
        sample_indices = np.flatnonzero(
            self.complete_masks[trait] & sample_mask & np.isfinite(pcs).all(axis=1)
        )
        matrix, names = build_design_matrix(self.covariates[trait], sample_indices)
        outcome = self.outcomes[trait].take(sample_indices)
        if trait in self.transforms:
            outcome = replace(outcome, value=transform_values(outcome.value, self.transforms[trait]))
        data = TraitData(
            name=trait,
            sample_indices=sample_indices,
            outcome=outcome,
            covariates=np.hstack([matrix, pcs[sample_indices]]),
            covariate_names=(*names, *(f"PC{index + 1}" for index in range(pcs.shape[1]))),
            families=families[sample_indices],
            strata=self.strata[trait][sample_indices] if trait in self.strata else None,
            sample_weights=self.sample_weights[trait][sample_indices]
            if trait in self.sample_weights
            else None,
        )
        return data.take(np.arange(len(sample_indices)))  # Drops constant and collinear covariates.


def transform_values(values: Floats, transform: str) -> Floats:
    """Apply `log` (natural) or `inverse_normal`.

    The latter is Phi^-1((rank - 3/8) / (n + 1/4)), with mean ranks for ties (Blom 1958).
    """
    if transform == "log":
        return np.log(values)
    from scipy.special import ndtri

    return ndtri((pd.Series(values).rank().to_numpy() - 0.375) / (len(values) + 0.25))
