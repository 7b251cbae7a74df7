"""The paths of a study's results."""

from dataclasses import dataclass
from pathlib import Path

from prsflow.config.study import Study
from prsflow.core.files import to_file_name
from prsflow.domain.result_schemas import Export, list_tables
from prsflow.io.sumstats.metadata import get_metadata_path


@dataclass(frozen=True)
class OutputPaths:
    study: Study

    def __truediv__(self, name: str) -> Path:
        return self.directory / name

    @property
    def directory(self) -> Path:
        return Path(self.study.output)

    def get_table(self, name: str) -> Path:
        return self / f"tables/{name}.tsv"

    def get_exact_table(self, name: str) -> Path:
        """Return the path of a table's version with its counts below `min_cell_count`."""
        return self / f"individuals/tables/{name}.tsv"

    def get_match_log(self, score: str) -> Path:
        return self / f"matching/{to_file_name(score)}.tsv.gz"

    @property
    def required_tables(self) -> list[Path]:
        """The tables that are always written, if only as a header."""
        return [self.get_table(name) for name in list_tables(Export.ALWAYS)]

    @property
    def weights(self) -> dict[tuple[str, str], Path]:
        return {
            pair: self / f"weights/{'.'.join(to_file_name(name) for name in pair if name)}.txt.gz"
            for pair in self.study.pairs
            if self.study.scores[pair[1]].method or self.study.scores[pair[1]].weights
        }

    @property
    def normalized_scores(self) -> Path:
        """Written only if there are PCs, which by default depends on the variants."""
        return self / "individuals/normalised_scores.tsv.gz"

    @property
    def results(self) -> list[Path]:
        """Every file that this study may write, but those in work/, logs/ and figures/."""
        requirements = self.study.requirements
        gwas_paths = [self / f"gwas/{to_file_name(trait)}.tsv.gz" for trait in requirements.gwas_traits]
        tables = [*list_tables(Export.ALWAYS, Export.IF_NOT_EMPTY), "notes"]
        return [
            *(self / name for name in ("report.html", "methods.txt", "provenance.json")),
            *(self / f"individuals/{name}" for name in ("samples.tsv", "scores.tsv.gz")),
            *gwas_paths,
            *map(get_metadata_path, gwas_paths),
            *map(self.get_match_log, requirements.sumstats_scores + requirements.scoring_file_scores),
            self.normalized_scores,
            *map(self.get_table, [*tables, "pgs_catalog"]),
            *map(self.get_exact_table, tables),
            *self.weights.values(),
            *[self / "model.zip"] * bool(self.weights),
        ]
