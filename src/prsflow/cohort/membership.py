"""Which samples are in the study, and in which set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from prsflow.cohort.split import MAX_MATCHED_SET, SplitAssignment, split_samples
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import SampleCount, create_warning
from prsflow.core.errors import InputError
from prsflow.core.limits import MAX_COVARIATE_LEVELS
from prsflow.domain.results import ResultTables, concat_tables, record_exclusion
from prsflow.domain.settings import SplitSettings
from prsflow.domain.traits import DISCOVERY, EXCLUDED, TARGET, TUNING, TrainingTrait, TraitData
from prsflow.io.phenotypes.ids import NOT_KEPT, REMOVED, WITHDRAWN, match_id_list
from prsflow.io.phenotypes.table import PhenotypeTable

if TYPE_CHECKING:
    from prsflow.cohort.reference import ReferenceProjection
    from prsflow.cohort.structure import CohortStructure
    from prsflow.domain.genotypes.dataset import Genotypes

INCOMPLETE = "missing every trait, or its covariates"
_MIN_RESIDUAL_SAMPLES = 5
MIN_USEFUL_TUNING_SAMPLES = 200  # The standard error of a correlation is then 0.07.
_MAX_X_VARIANTS, _MIN_EXPECTED_HOMOZYGOTES = 64, 10

ScoreValues = dict[tuple[str, str], Floats]
"""Every sample's scores, by trait and score."""


def select_scores(scores: ScoreValues, trait: str) -> dict[str, Floats]:
    return {name: values for (score_trait, name), values in scores.items() if score_trait == trait}


@dataclass(frozen=True)
class Cohort:
    """Each sample's set, family and PCs. It holds no outcome."""

    assignment: SplitAssignment
    pcs: Floats | None
    tables: ResultTables
    reference: ReferenceProjection | None = None
    uncorrected_pcs: Floats | None = None

    @property
    def normalization_pcs(self) -> Floats | None:
        """PCs that depend on a sample's genotypes alone, so that a stored model can reproduce them."""
        return self.ancestry_pcs if self.uncorrected_pcs is None else self.uncorrected_pcs

    @property
    def ancestry_pcs(self) -> Floats | None:
        """With a reference, these exist even if no PC is a covariate."""
        return self.reference.pcs if self.reference else self.pcs

    @property
    def training_mask(self) -> Mask:
        return np.isin(self.assignment.sets, [DISCOVERY, TUNING])

    @property
    def included_mask(self) -> Mask:
        return self.assignment.sets != EXCLUDED

    @property
    def sets_by_fit(self) -> Sequence[np.ndarray]:
        """The sets of the one fit or, under cross-validation, of each fold and of a final fit on all."""
        return self.assignment.fold_sets or [self.assignment.sets]

    def select_trait(self, phenotypes: PhenotypeTable, trait: str, sample_mask: Mask) -> TraitData:
        return phenotypes.build_trait_data(trait, self.assignment.families, self.pcs, sample_mask)

    def select_training_data(self, phenotypes: PhenotypeTable, trait: str) -> list[TrainingTrait]:
        """Return the data on which weights may be fitted, once per fit; none if all samples are held out."""
        fits = []
        for sets in self.sets_by_fit if self.assignment.fold_sets or self.training_mask.any() else ():
            data = self.select_trait(phenotypes, trait, np.isin(sets, [DISCOVERY, TUNING]))
            _validate_trait_data(data, "discovery and tuning sets")
            fits.append(TrainingTrait(code_large_strata(data), sets, self.ancestry_pcs))
        return fits

    def select_target_data(
        self, phenotypes: PhenotypeTable, trait: str, scores: Mapping[str, Floats]
    ) -> tuple[TraitData, ResultTables]:
        """Return the target samples that have all of `scores`, and the counts of those without."""
        sample_mask, results = (self.assignment.sets == TARGET) & phenotypes.complete_masks[trait], []
        for score, values in scores.items():
            missing_mask = sample_mask & np.isnan(values)
            missing_count, total_count = missing_mask.sum(), sample_mask.sum()
            sample_mask = sample_mask & ~missing_mask
            if missing_count:
                step = f"in the target, missing score {score}"
                results.append(
                    record_exclusion("people", step, missing_count, sample_mask.sum(), trait=trait)
                )
            if missing_count > total_count / 4:
                warning = create_warning(
                    "target_missing_score",
                    "{missing_count:,} of {total_count:,} target samples lack score '{name}' "
                    "and are excluded.",
                    trait=trait,
                    name=score,
                    missing_count=SampleCount(missing_count),
                    total_count=SampleCount(total_count),
                )
                results.append(ResultTables(warning))
        data = self.select_trait(phenotypes, trait, sample_mask)
        _validate_trait_data(data, "target set")
        return data, concat_tables(results)

    def summarize(self, phenotypes: PhenotypeTable, scores: ScoreValues) -> ResultTables:
        """Return all exclusions, and each set's size. Under cross-validation, only the target's is given."""
        results = [phenotypes.tables, self.tables]
        labels = (DISCOVERY, TUNING) if self.assignment.folds is None else ()
        for trait in phenotypes.outcomes:
            sets = {
                label: self.select_trait(phenotypes, trait, self.assignment.sets == label) for label in labels
            }
            sets[TARGET], exclusions = self.select_target_data(
                phenotypes, trait, select_scores(scores, trait)
            )
            rows = [
                (trait, label, len(data), np.nan if cases is None else cases, len(set(data.families)))
                for label, data in sets.items()
                for cases in [data.outcome.case_count]
                if len(data)
            ]
            sizes = pd.DataFrame(rows, columns=["trait", "set", "n", "n_cases", "families"])
            results += [exclusions, ResultTables(sets=sizes)]
        return concat_tables(results)

    def to_table(self, sample_ids: pd.Series) -> pd.DataFrame:
        """Return individuals/samples.tsv. A sample that has withdrawn is not even listed."""
        assignment = self.assignment
        columns = {"IID": sample_ids, "set": assignment.sets, "reason": assignment.exclusion_reasons}
        if assignment.folds is not None:
            columns["fold"] = np.where(assignment.folds > 0, assignment.folds, np.nan)
        columns["family"] = np.where(self.included_mask, assignment.families + 1, np.nan)
        if self.reference:
            columns["genetic_ancestry"] = self.reference.labels
            columns["ancestry_probability"] = self.reference.probabilities
        if self.ancestry_pcs is not None:
            columns |= {f"PC{number}": values for number, values in enumerate(self.ancestry_pcs.T, 1)}
        return pd.DataFrame(columns)[~np.isin(assignment.exclusion_reasons, [REMOVED, WITHDRAWN])]


def build_cohort(
    phenotypes: PhenotypeTable,
    structure: CohortStructure | None,
    *,
    split: SplitSettings,
    needs_discovery: bool,
    needs_tuning: bool,
    can_tune_from_statistics: bool = False,
    overlap_files: Sequence[str],
    id_column: str | None,
    is_human: bool,
    seed: int,
) -> Cohort:
    """`is_human` applies if there is no `structure`, whose genotypes decide otherwise."""
    pcs = structure.pcs if structure else None
    projections = (structure.reference, structure.uncorrected_pcs) if structure else (None, None)
    reasons, exclusions = _collect_exclusions(phenotypes, structure)
    if not phenotypes.outcomes:  # No weights are fitted on these samples, so no split is required.
        sets = np.where(reasons == "", TARGET, EXCLUDED).astype(object)
        return Cohort(
            SplitAssignment(sets, reasons, phenotypes.declared_families, ResultTables()),
            pcs,
            exclusions,
            *projections,
        )
    overlap_mask, overlap_results = _read_overlap_lists(phenotypes, overlap_files, id_column)
    if needs_tuning and can_tune_from_statistics and _is_tuning_set_too_small(split, reasons == ""):
        needs_tuning = False
    assignment = split_samples(
        split=split,
        eligible_mask=reasons == "",
        declared_families=phenotypes.declared_families,
        pairs=structure.pairs if structure else None,
        predefined_sets=phenotypes.sets,
        strata=_compute_strata(phenotypes),
        overlap_mask=overlap_mask,
        needs_discovery=needs_discovery,
        needs_tuning=needs_tuning,
        seed=seed,
        sample_ids=phenotypes.samples["IID"],
        matched_sets=list(phenotypes.strata.values()),
        kinship_cutoff=structure.kinship_cutoff if structure else None,
        is_human=structure.is_human if structure else is_human,
    )
    assignment.exclusion_reasons[reasons != ""] = reasons[reasons != ""]
    return Cohort(
        assignment, pcs, concat_tables([exclusions, overlap_results, assignment.tables]), *projections
    )


def _is_tuning_set_too_small(split: SplitSettings, eligible_mask: Mask) -> bool:
    """A tuning set that the config names, enlarges or cross-validates is used at any size."""
    is_requested = split.column or split.folds or split.tuning > SplitSettings().tuning
    return not is_requested and split.tuning * int(eligible_mask.sum()) < MIN_USEFUL_TUNING_SAMPLES


def get_sex_groups(phenotypes: PhenotypeTable) -> Integers | None:
    """Return the level of a two-level covariate named sex or gender, negative if missing; or None."""
    for trait in phenotypes.outcomes:
        values_by_name = phenotypes.get_covariate_values(trait, np.arange(len(phenotypes.samples)))
        for name, values in values_by_name.items():
            if name.lower() in ("sex", "gender"):
                codes, levels = pd.factorize(pd.Series(values).replace("", None))
                return codes if len(levels) == 2 else None
    return None


def validate_x_dosages(genotypes: Genotypes, sex_groups: Integers) -> None:
    """Raise `InputError` if one sex's X dosages end at 1: haploid dosages that no genotype file declared."""
    indices = np.flatnonzero(genotypes.genome.is_hemizygous(genotypes.variants))
    if not len(indices):
        return
    dosages = genotypes.read(indices[:: 1 + len(indices) // _MAX_X_VARIANTS]).to_dense()
    counts = np.array([np.count_nonzero(dosages[:, sex_groups == level] > 1.05) for level in (0, 1)])
    sizes = np.bincount(sex_groups[sex_groups >= 0], minlength=2)
    if ((counts == 0) & (counts[::-1] * sizes / sizes[::-1] >= _MIN_EXPECTED_HOMOZYGOTES)).any():
        raise InputError(
            "On chromosome X, the dosages of one sex in `samples` never exceed 1, so they are haploid, but "
            "the genotype files declare neither sex nor ploidy, so males would count at half weight. Add the "
            "GT field to the X records, or double the males' dosages."
        )


def _read_overlap_lists(
    phenotypes: PhenotypeTable, paths: Sequence[str], id_column: str | None
) -> tuple[Mask, ResultTables]:
    overlap_mask, warnings = np.zeros(len(phenotypes.samples), bool), []
    for path in paths:
        listed_mask = match_id_list(path, phenotypes.samples["IID"], id_column)
        overlap_mask |= listed_mask
        if not listed_mask.any():
            raise InputError(
                f"The overlap list {path} matches no sample of this cohort, whose IDs look like "
                f"'{phenotypes.samples['IID'].iloc[0]}'. List the same type of ID or, if no sample overlaps, "
                "set `overlap: none`."
            )
    filtered_mask = np.isin(phenotypes.exclusion_reasons, [REMOVED, NOT_KEPT])
    if filtered_count := np.count_nonzero(overlap_mask & filtered_mask):
        template = (
            "{sample_count:,} samples of an overlap list are excluded by `keep` or `remove`, so their "
            "relatives cannot be detected and may be in the target set. Exclude them by `overlap` alone."
        )
        warnings.append(
            create_warning("overlap_list_filtered", template, sample_count=SampleCount(filtered_count))
        )
    return overlap_mask, ResultTables(*warnings)


def _collect_exclusions(
    phenotypes: PhenotypeTable, structure: CohortStructure | None
) -> tuple[np.ndarray, ResultTables]:
    """Return each sample's reason for exclusion, or '', and the counts that `phenotypes` does not have."""
    reasons = phenotypes.exclusion_reasons.copy()
    filters = [structure.exclusion_reasons] if structure else []
    if phenotypes.outcomes:
        complete_mask = np.any(list(phenotypes.complete_masks.values()), axis=0)
        filters.append(np.where(complete_mask, "", INCOMPLETE).astype(object))
    exclusions = []
    for new_reasons in filters:
        for reason in pd.unique(new_reasons[(reasons == "") & (new_reasons != "")]):
            excluded_mask = (reasons == "") & (new_reasons == reason)
            reasons[excluded_mask] = reason
            exclusions.append(record_exclusion("people", reason, excluded_mask.sum(), (reasons == "").sum()))
    return reasons, concat_tables(exclusions)


def _compute_strata(phenotypes: PhenotypeTable) -> Integers:
    """Return the rarest trait for which each sample is a case, so that the split balances every trait."""
    # The outcomes of a predefined target set must not influence the split.
    visible_mask = True if phenotypes.sets is None else phenotypes.sets != TARGET
    case_masks = [
        (outcome.value == 1) & visible_mask
        for outcome in phenotypes.outcomes.values()
        if outcome.family.has_events
    ]
    strata = np.zeros(len(phenotypes.samples), np.int64)
    for stratum, case_mask in enumerate(sorted(case_masks, key=np.count_nonzero, reverse=True), 1):
        strata[case_mask] = stratum
    return strata


def code_large_strata(data: TraitData) -> TraitData:
    """Adjust the GWAS and the tuning for centres, which they cannot condition on, by indicator columns."""
    if data.strata is None:
        return data
    levels, sizes = np.unique(data.strata, return_counts=True)
    levels = levels[sizes > MAX_MATCHED_SET]
    if len(levels) > MAX_COVARIATE_LEVELS:
        raise InputError(
            f"`strata` of trait '{data.name}' has {len(levels):,} levels of over {MAX_MATCHED_SET} samples; "
            f"a GWAS can adjust for {MAX_COVARIATE_LEVELS}. Merge levels, or use external scores only."
        )
    return replace(
        data,
        covariates=np.hstack([data.covariates, data.strata[:, None] == levels]),
        covariate_names=(*data.covariate_names, *(f"stratum {level}" for level in levels)),
    ).take(np.arange(len(data)))


def _validate_trait_data(data: TraitData, set_name: str) -> None:
    covariate_count, outcome = data.covariates.shape[1], data.outcome
    if len(data) < covariate_count + _MIN_RESIDUAL_SAMPLES:
        raise InputError(
            f"Trait '{data.name}' has {len(data)} complete samples in the {set_name}; "
            f"{covariate_count + _MIN_RESIDUAL_SAMPLES} are required ({covariate_count} covariates + "
            f"{_MIN_RESIDUAL_SAMPLES}). Reduce `pcs` or `covariates`, add samples or, if weights are fitted "
            "in this study, set `split: {folds: 5}`."
        )
    if outcome.case_count == 0:
        defect = "no cases"
    elif not outcome.family.has_time and not np.ptp(outcome.value):
        defect = "no controls" if outcome.family.has_controls else "a constant value"
    else:
        return
    raise InputError(
        f"Trait '{data.name}' has {defect} in the {set_name} ({len(data):,} samples). "
        "Change `split`, add samples, or remove the trait."
    )
