"""Harmonise the scoring files with the cohort's variants, and write their logs."""

from typing import Self

from prsflow.domain.settings import SampleFilter
from prsflow.io.scoring_files.catalog import ScoringFileInput
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, save_pickle


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    sample_filter: SampleFilter
    genome_build: str | None
    chains: list[str]
    scoring_files: dict[str, ScoringFileInput]

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        scores = {name: context.study.scores[name] for name in context.requirements.scoring_file_scores}
        return cls(
            genotypes=context.genotypes,
            sample_filter=context.study.sample_filter,
            genome_build=context.study.genome_build,
            chains=context.study.chains,
            scoring_files={name: score.scoring_file_input for name, score in scores.items()},
        )

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.chains, *(file.path for file in self.scoring_files.values())]


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.domain.results import concat_tables
    from prsflow.harmonization.weights import harmonize_weights
    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.io.tables.writing import write_table

    genotypes, results = parameters.genotypes.open(), []
    sample_mask = compute_filter_mask(parameters.sample_filter, genotypes.samples["IID"])
    matches = harmonize_weights(
        list(parameters.scoring_files.values()),
        genotypes,
        genome_build=parameters.genome_build,
        chains=parameters.chains,
        sample_mask=sample_mask,
        missing_calls=parameters.genotypes.options.missing_calls,
        fasta=parameters.genotypes.options.fasta,
        threads=job.threads,
    )
    outputs = zip(parameters.scoring_files, matches, job.output.weights, job.output.logs, strict=True)
    for name, match, weights_path, log_path in outputs:
        write_table(match.log, log_path, threads=job.threads)
        save_pickle(weights_path, {(None, name): [match.weights]})
        results.append(match.tables.with_labels(score=name))
    job.save(results=concat_tables(results))
