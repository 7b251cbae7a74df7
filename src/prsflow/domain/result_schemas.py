"""Every result table, with its columns in order. The Snakefile imports this, so it avoids numpy."""

from dataclasses import dataclass
from enum import Enum, auto


class Export(Enum):
    """When a table is written to tables/."""

    ALWAYS = auto()
    IF_NOT_EMPTY = auto()
    NEVER = auto()
    """It holds the data of a figure."""


@dataclass(frozen=True)
class TableSchema:
    columns: tuple[str, ...]
    export: Export


_COLUMNS = {
    Export.ALWAYS: {
        "metrics": "trait score group metric model estimate ci_low ci_high ci_method n n_cases "
        "standard_error",
        "quantiles": "trait score quantile adjusted n n_cases estimate ci_low ci_high",
        "comparisons": "trait group score_a score_b metric model difference ci_low ci_high p_value test "
        "p_adjusted",
        "pitfalls": "trait analysis r2 expected_under_null n variants",
    },
    Export.IF_NOT_EMPTY: {
        "added_value": "trait score added_to estimate ci_low ci_high p_value p_adjusted",
        "group_tests": "trait score column level reference n relative_accuracy ci_low ci_high "
        "p_heterogeneity",
        "bootstrap_summary": "trait score group replicates failed",
        "calibration": "trait score bin n predicted observed ci_low ci_high basis horizon",
        "risk": "trait score percentile risk ci_low ci_high basis horizon",
        "top_percent": "trait score top_percent share n n_cases ratio ci_low ci_high sensitivity specificity "
        "ppv npv basis horizon",
        "decision": "trait score threshold strategy net_benefit basis",
        "ancestry_accuracy": "trait score bin distance n estimate ci_low ci_high",
        "pc_correlations": "trait score pc raw normalised",
        "coefficients": "trait score term coefficient standard_error estimate ci_low ci_high p_value",
        "overlap": "trait score shared_samples ci_low ci_high p_value sumstats",
        "interactions": "trait score covariate estimate ci_low ci_high p_value",
        "baseline_calibration": "trait score model bin n predicted observed ci_low ci_high basis horizon",
        "frozen_calibration": "trait score model bin n predicted observed ci_low ci_high basis horizon",
        "frozen_decision": "trait score threshold strategy net_benefit basis",
        "group_risk": "trait score group time percentile risk ci_low ci_high basis",
        "group_calibration": "trait score group bin n n_cases predicted observed ci_low ci_high basis "
        "horizon",
        "baseline_decision": "trait score threshold strategy net_benefit basis",
        "reclassification": "trait score status baseline_category updated_category n proportion",
        "characteristics": "trait status variable level n proportion mean sd",
        "transformed_metrics": "trait score transform group metric model estimate ci_low ci_high ci_method n "
        "n_cases standard_error",
        "threshold_search": "trait score r2 p variants tuning_r2 chosen",
        "bayes_fits": "trait score fit heritability polygenicity regularisation expected_r2",
        "genetic_correlations": "trait score gwas genetic_correlation error_correlation heritability",
        "annotation_enrichments": "trait score annotation enrichment",
        "ensemble": "trait score candidate coefficient tuning_r2",
        "coverage": "score kind file_format effect_allele variants matched count_share weight_share",
        "inflation": "trait inflation variants n n_cases hits model",
        "genetic_ancestry": "population n reference_n",
        "sets": "trait set n n_cases families",
        "flow": "what trait score step lost left",
    },
    Export.NEVER: {
        "bootstrap_histogram": "trait score metric model low high count",
        "distributions": "trait score status low high density",
        "roc": "trait score model false_positive_rate true_positive_rate",
        "survival_curves": "trait score score_group time risk ci_low ci_high at_risk events",
        "interaction_curves": "trait score covariate level value estimate ci_low ci_high",
        "baseline_distributions": "trait score model status low high density",
        "manhattan": "trait chromosome position neg_log10_p",
        "qq": "trait expected observed",
        "genome": "is_human",
        "kinship_histogram": "low high pairs",
        "pc_variance": "pc variance_share",
        "pc_density": "x_pc y_pc x y width height count",
    },
}
# Figures show these tables with their small cells pooled. The values are the columns that pooling adds.
# Pooled quantiles are also exported: with few cases in the reference, no other estimate can be shared.
_POOLED_COLUMNS = {
    "quantiles": ("lowest", "highest"),
    "calibration": (),
    "baseline_calibration": (),
    "baseline_decision": (),
    "frozen_calibration": (),
    "frozen_decision": (),
    "roc": (),
    "decision": (),
    "survival_curves": (),
}

SCHEMAS = {
    name: TableSchema(tuple(columns.split()), export)
    for export, tables in _COLUMNS.items()
    for name, columns in tables.items()
}
SCHEMAS |= {
    f"pooled_{name}": TableSchema(
        (*SCHEMAS[name].columns, *columns), Export.IF_NOT_EMPTY if name == "quantiles" else Export.NEVER
    )
    for name, columns in _POOLED_COLUMNS.items()
}


def list_tables(*exports: Export) -> list[str]:
    return [name for name, schema in SCHEMAS.items() if schema.export in exports]
