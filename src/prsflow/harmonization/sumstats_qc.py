"""Quality control of summary statistics against genotypes, after Privé et al. 2022 (HGG Advances 3:100136).

Their thresholds assume a large sample of the GWAS's ancestry. Here each is applied to a bound of the
cohort frequency's confidence interval, so that a small cohort or another ancestry excludes no valid variants.
"""

from collections.abc import Callable

import numpy as np

from prsflow.core.arrays import Floats, Mask
from prsflow.core.diagnostics import Message
from prsflow.core.errors import InputError
from prsflow.harmonization.candidates import PALINDROMIC, SAME_ORDER, MatchStatus
from prsflow.harmonization.keys import iter_chunks
from prsflow.harmonization.matching import (
    MIN_INFORMATIVE_VARIANTS,
    Matches,
    MomentsReader,
    compute_wilson_interval,
    read_frequencies,
)
from prsflow.io.sumstats.formats import MUNGE_SUMSTATS

Columns = dict[str, np.ndarray]

MIN_SAMPLE_SIZE_RATIO = 0.5
MAX_FREQUENCY_DIFFERENCE = 0.1
MIN_SD_RATIO, MAX_SD_EXCESS = 0.5, 0.1
MAX_DISCORDANT_FRACTION = 0.35  # Between continents, far fewer variants than this change their minor allele.
SAMPLING_Z = 4.5
MAD_TO_SD = 1.4826
MAX_CONTROL_VARIANTS = 5000


def validate_beta_scale(matches: Matches) -> None:
    """Reject ratios in the beta column: at non-significant variants a beta is near 0, and a ratio near 1."""
    beta, column_name = matches.values["beta"], matches.file.columns.get("beta")
    if not column_name or (beta <= 0).any() or matches.values["is_ratio"].any():
        return
    null_betas = beta[np.isfinite(beta) & (matches.values["neg_log10_p"] < 1)]
    if len(null_betas) >= MIN_INFORMATIVE_VARIANTS and np.median(np.abs(null_betas - 1)) < 0.2:
        raise InputError(
            f"{matches.file.describe_column('beta')}: all values are positive and centred on 1, so they are "
            f"ratios and not betas. Add `columns: {{odds_ratio: {column_name}}}` to the score."
        )


def infer_effect_allele(matches: Matches, read_moments: MomentsReader) -> tuple[bool, Message]:
    """Decide between A1 and A2. Return whether the file's allele columns must be swapped, and the evidence.

    MungeSumstats writes the reference allele as A1, and the effect and FRQ for A2. PLINK and LDSC write both
    for A1. Raises `InputError` if the header is that of MungeSumstats and the data do not decide.
    """
    file, indices = matches.file, np.flatnonzero(~matches.has_flags(PALINDROMIC))
    indices = indices[:: 1 + len(indices) // MAX_CONTROL_VARIANTS]
    is_counted, file_frequency = matches.has_flags(SAME_ORDER)[indices], matches.values["frequency"][indices]
    counted_frequency = read_frequencies(read_moments, matches.variant_indices[indices])[0]
    cohort_frequency = np.where(is_counted, counted_frequency, 1 - counted_frequency)
    is_informative = np.abs(cohort_frequency - 0.5) > 0.1
    mask = is_informative & (np.abs(file_frequency - 0.5) > 0.1)
    is_concordant = ((file_frequency > 0.5) == (cohort_frequency > 0.5))[mask]
    has_munged_header = file.file_format == MUNGE_SUMSTATS.name
    # Minor allele frequencies agree with the allele that is usually minor, whichever has the effect.
    is_maf = not (matches.values["frequency"] > 0.5).any()
    min_fraction = 0.95 if is_maf else 1 - MAX_DISCORDANT_FRACTION
    evidence = Message(
        "the frequencies in '{column}' are those of that allele", column=file.columns.get("frequency")
    )
    if _is_prevalent(is_concordant, min_fraction):
        return False, evidence
    if _is_prevalent(~is_concordant, min_fraction) and (has_munged_header or not is_maf):
        return True, evidence
    if not has_munged_header:
        return False, Message("that is the convention of this layout")
    # The reference allele is the major allele of about three variants in four.
    is_a1_minor = cohort_frequency[is_informative] > 0.5
    is_a1_alt = _is_prevalent(~is_counted, 0.99) and is_a1_minor.sum() > 0.35 * len(is_a1_minor)
    if (is_a1_alt or _is_prevalent(is_a1_minor, 0.95)) and not _is_prevalent(is_concordant, 0.65):
        return True, Message("that column is not the reference allele, as it would be from MungeSumstats")
    a2, a1 = file.columns["effect_allele"], file.columns["other_allele"]
    raise InputError(
        f"{file.path}: the effect allele is '{a1}' in PLINK and LDSC but '{a2}' in MungeSumstats, which "
        "writes this header, and allele frequencies do not decide. Check the source's documentation, and add "
        f"`columns: {{effect_allele: {a1}}}` or `columns: {{effect_allele: {a2}}}` to the score."
    )


def _is_prevalent(mask: Mask, min_fraction: float) -> bool:
    """Return True if `mask` holds for `min_fraction` of its entries, and 3 standard errors above half."""
    return bool(len(mask) and mask.mean() >= max(min_fraction, 0.5 + 1.5 / np.sqrt(len(mask))))


def validate_frequencies(matches: Matches) -> None:
    """Discard the file's frequencies if they are MAFs, and reject them if many are the other allele's."""
    file_frequency, cohort_frequency = matches.get_aligned_frequency(), matches.values["cohort_frequency"]
    is_informative = (np.abs(file_frequency - 0.5) > 0.1) & (np.abs(cohort_frequency - 0.5) > 0.1)
    if is_informative.sum() < MIN_INFORMATIVE_VARIANTS:
        return
    discordant_fraction = np.mean(((file_frequency > 0.5) != (cohort_frequency > 0.5))[is_informative])
    if 0.1 < discordant_fraction < 0.9 and not (matches.values["frequency"] > 0.5).any():
        matches.values["frequency"][:] = np.nan
        matches.add_diagnostic(
            "info",
            "minor_allele_frequencies",
            "The frequency column holds minor allele frequencies, and is ignored.",
        )
    elif discordant_fraction > MAX_DISCORDANT_FRACTION + 1 / np.sqrt(is_informative.sum()):
        raise InputError(
            f"{matches.file.describe_column('frequency')}: for {discordant_fraction:.0%} of variants this is "
            f"the frequency of the other allele, not of '{matches.file.columns['effect_allele']}'. If the "
            "allele columns are swapped, the effects have the wrong sign: assign them in `columns`. "
            "Otherwise, add `columns: {frequency: none}` to the score."
        )


def filter_variants(matches: Matches) -> None:
    """Exclude outliers in sample size, allele frequency and implied genotype SD.

    `matches.values` must be aligned, and include n_effective, cohort_frequency, allele_count and is_x.
    """
    matches.exclude_rows(_flag_low_sample_sizes(matches.values), MatchStatus.LOW_SAMPLE_SIZE)
    if not matches.matched_count:
        return
    values = matches.values
    max_allele_count = _estimate_max_allele_count(values)
    is_frequency_outlier = map_chunks(lambda chunk: _flag_frequency_outliers(chunk, max_allele_count), values)
    is_sd_outlier = _flag_sd_outliers(values, max_allele_count)
    matches.exclude_rows(is_frequency_outlier, MatchStatus.FREQUENCY_DIFFERS)
    matches.exclude_rows(is_sd_outlier[~is_frequency_outlier], MatchStatus.SD_DIFFERS)


def map_chunks(function: Callable[[Columns], np.ndarray], columns: Columns) -> np.ndarray:
    """Return `function(columns)` with small temporary arrays. `function` is row-wise, and may drop rows."""
    row_count = len(next(iter(columns.values())))
    chunks = ({name: column[rows] for name, column in columns.items()} for rows in iter_chunks(row_count))
    return np.concatenate([function(chunk) for chunk in chunks])


def _flag_low_sample_sizes(values: Columns) -> Mask:
    """X has its own threshold, because many studies in a meta-analysis omit it."""
    sample_sizes, is_low = values["n_effective"], np.zeros(len(values["is_x"]), bool)
    for group_mask in (~values["is_x"], values["is_x"]):
        if group_mask.any():
            threshold = MIN_SAMPLE_SIZE_RATIO * np.quantile(sample_sizes[group_mask], 0.9)
            is_low |= group_mask & (sample_sizes < threshold)
    return is_low


def _estimate_max_allele_count(values: Columns) -> float:
    """Return the allele count whose sampling error explains the median file-cohort frequency difference."""
    differences = map_chunks(_standardize_frequency_differences, values)
    if len(differences) < MIN_INFORMATIVE_VARIANTS:
        return np.inf
    return 1 / max((MAD_TO_SD * np.median(differences, overwrite_input=True)) ** 2, 1e-9)


def _standardize_frequency_differences(values: Columns) -> Floats:
    """Return |file frequency - cohort frequency| / sqrt(pq) for the common variants."""
    mean = (values["frequency"] + values["cohort_frequency"]) / 2
    is_common = np.abs(mean - 0.5) < 0.45
    differences = np.abs(values["frequency"] - values["cohort_frequency"])[is_common]
    return differences / _compute_genotype_sd(mean[is_common]) * np.sqrt(2)


def _compute_frequency_bounds(values: Columns, max_allele_count: float) -> tuple[Floats, Floats]:
    allele_count = values["allele_count"] / (1 + values["is_x"])  # A hemizygous allele is counted twice.
    return compute_wilson_interval(
        values["cohort_frequency"], np.minimum(allele_count, max_allele_count), SAMPLING_Z
    )


def _flag_frequency_outliers(values: Columns, max_allele_count: float) -> Mask:
    lower, upper = _compute_frequency_bounds(values, max_allele_count)
    frequency = values["frequency"]
    return (frequency < lower - MAX_FREQUENCY_DIFFERENCE) | (frequency > upper + MAX_FREQUENCY_DIFFERENCE)


def _flag_sd_outliers(values: Columns, max_allele_count: float) -> Mask:
    """The genotype SD that a GWAS implies is c / sqrt(n SE^2 + beta^2), where c is the trait's SD or 2.

    c is estimated, so the trait's scale need not be known. A missing n is assumed constant across variants.
    """
    if map_chunks(_is_informative_for_scale, values).sum() < MIN_INFORMATIVE_VARIANTS:
        return np.zeros(len(values["cohort_frequency"]), bool)

    def compute_median(statistic: Callable[[Floats, Floats], Floats]) -> float:
        def evaluate_chunk(chunk: Columns) -> Floats:
            cohort_sd = _compute_genotype_sd(chunk["cohort_frequency"])
            return statistic(_compute_implied_sd(chunk), cohort_sd)[_is_informative_for_scale(chunk)]

        return np.median(map_chunks(evaluate_chunk, values), overwrite_input=True)

    scale = compute_median(lambda implied_sd, cohort_sd: cohort_sd / implied_sd)
    residual_sd = MAD_TO_SD * compute_median(
        lambda implied_sd, cohort_sd: np.abs(implied_sd * scale - cohort_sd)
    )

    def flag_chunk(chunk: Columns) -> Mask:
        implied_sd = _compute_implied_sd(chunk) * scale
        lower, upper = _compute_frequency_bounds(chunk, max_allele_count)
        min_sd = np.minimum(_compute_genotype_sd(lower), _compute_genotype_sd(upper))
        max_sd = _compute_genotype_sd(np.clip(0.5, lower, upper)) * np.sqrt(
            1 + chunk["is_x"].astype(np.float32)
        )
        is_out_of_range = (implied_sd < MIN_SD_RATIO * min_sd) | (implied_sd > max_sd + MAX_SD_EXCESS)
        residuals = implied_sd - _compute_genotype_sd(chunk["cohort_frequency"])
        return is_out_of_range & (np.abs(residuals) > SAMPLING_Z * residual_sd)

    return map_chunks(flag_chunk, values)


def _compute_implied_sd(values: Columns) -> Floats:
    """Return the implied genotype SD up to the factor c."""
    standard_error, sample_size = values["standard_error"], values["n_effective"]
    return 1 / np.where(
        np.isnan(sample_size), standard_error, np.sqrt(sample_size * standard_error**2 + values["beta"] ** 2)
    )


def _is_informative_for_scale(values: Columns) -> Mask:
    is_common = _compute_genotype_sd(values["cohort_frequency"]) > _compute_genotype_sd(np.array(0.1))
    return np.isfinite(_compute_implied_sd(values)) & is_common & ~values["is_x"]


def _compute_genotype_sd(frequency: Floats) -> Floats:
    return np.sqrt(2 * frequency * (1 - frequency))
