"""Run `prsflow score` in this process, on small VCF files."""

import pandas as pd

from prsflow.cli.score import score_files


def write_vcf(directory, records, sample_ids=None):
    """Each record is `CHROM POS ID REF ALT` and then one GT per sample, separated by spaces."""
    rows = [record.split() for record in records]
    sample_ids = sample_ids or [f"s{index}" for index in range(len(rows[0]) - 5)]
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={name}>" for name in dict.fromkeys(row[0] for row in rows)),
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *sample_ids]),
        *("\t".join([*row[:5], ".\t.\t.\tGT", *row[5:]]) for row in rows),
    ]
    path = directory / "genotypes.vcf"
    path.write_text("\n".join(lines) + "\n")
    return path


def run_score(directory, weights, genotypes, **settings):
    output = directory / "scores.tsv"
    settings = {"min_coverage": 0.75, "genome_build": None, "logs": None, "threads": 1} | settings
    score_files(list(map(str, weights)), [str(genotypes)], output, **settings)
    return pd.read_table(output, dtype={"IID": str}, index_col="IID")
