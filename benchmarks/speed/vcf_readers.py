"""Read a VCF's genotypes into arrays, and save their sums to sums.npy. Each reader imports only its own tool.

Usage: vcf_readers.py READER THREADS PATH [FIELD [WEIGHTS]]
"""

import csv
import sys
from pathlib import Path


def sum_variants_with_prsflow(threads, path):
    from prsflow.core.parallel import configure_process

    configure_process()
    import numpy as np

    from prsflow.io.genotypes.opening import open_with_temporary_cache

    with open_with_temporary_cache([path], threads) as genotypes:
        variant_indices = np.arange(genotypes.variant_count)
        totals = genotypes.map_blocks(
            lambda block, _: block.compute_moments().total, variant_indices, threads
        )
        return np.concatenate(list(totals))


def read_dosages(record, field):
    """The simulated files have no missing call, so with `gts012` a genotype's type is its ALT count."""
    return record.gt_types if field == "GT" else record.format("DS")[:, 0]


def sum_variants_with_cyvcf2(threads, path, field):
    import cyvcf2

    return [read_dosages(record, field).sum() for record in cyvcf2.VCF(path, gts012=True, threads=threads)]


def score_samples_with_cyvcf2(_threads, path, field, weights_path):
    import cyvcf2

    file, scores = cyvcf2.VCF(path, gts012=True), 0.0
    for row in csv.DictReader(Path(weights_path).read_text().splitlines(), delimiter="\t"):
        for record in file(f"{row['chr_name']}:{row['chr_position']}-{row['chr_position']}"):
            if row["rsID"] == record.ID:
                scores += float(row["effect_weight"]) * read_dosages(record, field)
    return scores


READERS = {
    "prsflow": sum_variants_with_prsflow,
    "cyvcf2": sum_variants_with_cyvcf2,
    "cyvcf2-indexed": score_samples_with_cyvcf2,
}

if __name__ == "__main__":
    sums = READERS[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
    import numpy as np

    np.save("sums.npy", sums)
