"""Write small genotype files with third-party writers, or as plain text, and read them back."""

import bgen
import cyvcf2
import numpy as np
import pgenlib

from prsflow.domain.settings import DEFAULT_GENOTYPE_OPTIONS
from prsflow.io.genotypes.opening import open_with_temporary_cache

VCF_HEADER = """##fileformat=VCFv4.3
##contig=<ID=1>
##contig=<ID=X>
##INFO=<ID=R2,Number=1,Type=Float,Description="Quality">
##INFO=<ID=DR2,Number=A,Type=Float,Description="Quality">
##INFO=<ID=END,Number=1,Type=Integer,Description="End">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="Depth">
##FORMAT=<ID=GT,Number=1,Type=String,Description="Call">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">
##FORMAT=<ID=HDS,Number=.,Type=Float,Description="Haplotype dosages">
##FORMAT=<ID=GP,Number=G,Type=Float,Description="Probabilities">
"""


def draw_counts(variant_count, sample_count, seed=0, dosages=False):
    """Common and rare variants with missing calls. With `dosages`, every third variant has only integers."""
    random = np.random.default_rng(seed)
    counts = random.binomial(2, random.random((variant_count, 1)) ** 4, (variant_count, sample_count)).astype(
        float
    )
    if dosages:
        fractional_mask = (counts == 1) & (np.arange(variant_count)[:, None] % 3 > 0)
        counts[fractional_mask] = random.uniform(0, 2, fractional_mask.sum()).round(3)
    counts[random.random(counts.shape) < 0.01] = np.nan
    return counts


def read_all(*paths, threads=1, variant_filter=None, sites=None, **options):
    """Return the genotypes, and their [variants, samples] counts."""
    options = DEFAULT_GENOTYPE_OPTIONS.model_copy(update=options)
    read_sites = None if sites is None else lambda: sites
    with open_with_temporary_cache(
        list(map(str, paths)), threads, variant_filter, options, read_sites
    ) as genotypes:
        return genotypes, genotypes.read(np.arange(len(genotypes.variants))).to_dense()


def write_genotypes(path, counts, ids=None, variant_offset=0):
    """Write variants rs<variant_offset + 1>... on chromosome 1, at which A is counted and G is not."""
    ids = [f"p{index}" for index in range(counts.shape[1])] if ids is None else list(ids)
    sites = [
        (100 * index, f"rs{index}") for index in range(variant_offset + 1, variant_offset + len(counts) + 1)
    ]
    writers = {".bed": _write_bed, ".pgen": _write_pgen, ".bgen": _write_bgen}
    writers.get(path.suffix, _write_vcf)(path, counts, ids, sites)
    return path


def write_vcf(path, ids, records):
    """Records have spaces for tabs. A .gz or .bcf file is converted from the text by htslib."""
    lines = [" ".join(["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT", *ids]), *records]
    text_path = path if path.suffix == ".vcf" else path.with_name("unconverted")
    text_path.write_text(VCF_HEADER + "".join(line.replace(" ", "\t") + "\n" for line in lines))
    if text_path != path:
        source = cyvcf2.VCF(str(text_path))
        writer = cyvcf2.Writer(str(path), source, mode="wb" if path.suffix == ".bcf" else "wz")
        for record in source:
            writer.write_record(record)
        writer.close()
    return path


def write_bgen(path, ids, variants, compression="zlib", embed=True):
    """Each variant is the options of `BgenWriter.add_variant` that differ from a plain SNP's."""
    with bgen.BgenWriter(path, len(ids), ids if embed else None, compression=compression) as writer:
        for index, options in enumerate(variants, 1):
            defaults = {"varid": f"v{index}", "rsid": f"rs{index}", "chrom": "01", "pos": 100 * index}
            writer.add_variant(**defaults | {"alleles": ["G", "A"], "bit_depth": 16} | options)
    return path


def _write_bed(path, counts, ids, sites):
    codes = np.zeros((len(counts), 4 * -(-len(ids) // 4)), int)
    codes[:, : len(ids)] = np.select([counts == 2, counts == 1, counts == 0], [0, 2, 3], 1)
    packed = codes.reshape(len(counts), -1, 4) @ [1, 4, 16, 64]
    path.write_bytes(b"\x6c\x1b\x01" + packed.astype(np.uint8).tobytes())
    path.with_suffix(".bim").write_text(
        "".join(f"1\t{name}\t0\t{position}\tA\tG\n" for position, name in sites)
    )
    path.with_suffix(".fam").write_text("".join(f"{iid} {iid} 0 0 0 -9\n" for iid in ids))


def _write_pgen(path, counts, ids, sites):
    has_dosages = bool((counts % 1 > 0).any())
    with pgenlib.PgenWriter(bytes(path), len(ids), len(counts), dosage_present=has_dosages) as writer:
        encoded = np.ascontiguousarray(np.nan_to_num(counts, nan=-9))
        if has_dosages:
            writer.append_dosages_batch(encoded)
        else:
            writer.append_biallelic_batch(encoded.astype(np.int8))
    lines = ["#CHROM\tPOS\tID\tREF\tALT", *(f"1\t{position}\t{name}\tG\tA" for position, name in sites)]
    path.with_suffix(".pvar").write_text("\n".join(lines) + "\n")
    path.with_suffix(".psam").write_text("\n".join(["#IID", *ids]) + "\n")


def _write_bgen(path, counts, ids, sites):
    probabilities = np.maximum(1 - np.abs(counts[:, :, None] - np.arange(3)), 0)
    variants = [
        {"pos": position, "rsid": name, "genotypes": np.ascontiguousarray(row)}
        for (position, name), row in zip(sites, probabilities, strict=True)
    ]
    write_bgen(path, ids, variants)


def _write_vcf(path, counts, ids, sites):
    def format_cell(count):
        return "./.:." if np.isnan(count) else f"{['0/0', '0|1', '1/1'][round(count)]}:{count:g}"

    records = [
        f"1 {position} {name} G A . . . GT:DS " + " ".join(map(format_cell, row))
        for (position, name), row in zip(sites, counts, strict=True)
    ]
    write_vcf(path, ids, records)
