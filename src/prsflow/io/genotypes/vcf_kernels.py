"""Kernels that split the lines of a text VCF and parse their sample columns."""

from functools import partial

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.jit import compile_kernel, compile_without_refcounts
from prsflow.domain.genotypes.kernels import MISSING, UNIT
from prsflow.io.genotypes.kernels import quantize_dosage

SITE_COLUMN_COUNT = 8
UNDECODED, DECODED, DECODED_AS_DIPLOID = range(3)
"""A line's status. DECODED_AS_DIPLOID means that DS was scaled without knowing a sample's ploidy."""
LINE_START, LINE_END = 0, SITE_COLUMN_COUNT + 2
"""Columns of `split_lines`. Those between them hold the tabs that end CHROM to FORMAT."""

_ALT_END, _INFO_END, _FORMAT_END = 5, SITE_COLUMN_COUNT, SITE_COLUMN_COUNT + 1
_TAB, _COLON, _COMMA, _SLASH, _BAR, _DOT, _MINUS, _PLUS, _ZERO, _E, _N, _A = b"\t:,/|.-+0ena"
_LOWER_CASE = 0x20
_ONE = np.uint64(1)
_SPACE, _CARRIAGE_RETURN, _Z = b" \rz"
_GT, _DS, _GP, _HDS = (int.from_bytes(key) for key in (b"GT", b"DS", b"GP", b"HDS"))

_compile_inline = partial(compile_kernel, _nrt=False, forceinline=True)


@compile_kernel
def split_lines(text: Integers, newlines: Integers) -> Integers:
    """Return the offsets of the start, the first nine tabs and the end of each line that is not blank.

    The end excludes trailing whitespace, and stands in for the tabs that a line lacks.
    """
    bounds, line_count = np.empty((len(newlines) - 1, LINE_END + 1), np.int64), 0
    for index in range(len(bounds)):
        start, end = newlines[index] + 1, newlines[index + 1]
        while end > start and (text[end - 1] == _SPACE or _TAB <= text[end - 1] <= _CARRIAGE_RETURN):
            end -= 1
        if end == start:
            continue
        bounds[line_count, LINE_START], bounds[line_count, LINE_END], offset = start, end, start
        for column in range(LINE_START + 1, LINE_END):
            while offset < end and text[offset] != _TAB:
                offset += 1
            bounds[line_count, column], offset = min(offset, end), offset + 1
        line_count += 1
    return bounds[:line_count]


@compile_kernel
def gather_sites(text: Integers, bounds: Integers) -> tuple[Integers, Integers]:
    """Return each line's columns up to INFO, as the offsets and the data of an Arrow array."""
    offsets = np.zeros(len(bounds) + 1, np.int64)
    for line in range(len(bounds)):
        offsets[line + 1] = offsets[line] + bounds[line, _INFO_END] - bounds[line, LINE_START]
    data = np.empty(offsets[-1], np.uint8)
    for line in range(len(bounds)):
        for index in range(offsets[line + 1] - offsets[line]):
            data[offsets[line] + index] = text[bounds[line, LINE_START] + index]
    return offsets, data


@compile_without_refcounts
def _parse_digits(text: Integers, offset: np.uint64, value: float) -> tuple[np.uint64, float, float]:
    """Append the digits at `offset` to `value`. Return the end offset, the value and 10 ** digit count."""
    scale = 1.0
    while _ZERO <= text[offset] <= _ZERO + 9:
        offset, value, scale = offset + _ONE, 10 * value + (text[offset] - _ZERO), 10 * scale
    return offset, value, scale


@compile_without_refcounts
def _parse_sign(text: Integers, offset: np.uint64) -> tuple[np.uint64, float]:
    end = offset + np.uint64(text[offset] == _MINUS or text[offset] == _PLUS)
    return end, -1.0 if text[offset] == _MINUS else 1.0


@compile_without_refcounts
def _is_nan_token(text: Integers) -> bool:
    return text[0] | _LOWER_CASE == _N and text[1] | _LOWER_CASE == _A and text[2] | _LOWER_CASE == _N


@_compile_inline
def _parse_decimal(text: Integers, offset: np.uint64) -> tuple[np.uint64, float]:
    """Return the end offset and the value, which is NaN for '.', 'nan' and ''."""
    offset, sign = _parse_sign(text, offset)
    offset, value, integer_scale = _parse_digits(text, offset, 0.0)
    fraction_scale = 1.0
    if text[offset] == _DOT:
        offset, value, fraction_scale = _parse_digits(text, offset + _ONE, value)
    if integer_scale * fraction_scale == 1:
        return offset + np.uint64(3 * _is_nan_token(text[offset:])), np.nan
    if text[offset] | _LOWER_CASE == _E:
        offset, exponent_sign = _parse_sign(text, offset + _ONE)
        offset, exponent, _ = _parse_digits(text, offset, 0.0)
        value *= 10.0 ** (exponent_sign * exponent)
    return offset, sign * value / fraction_scale


@compile_without_refcounts
def _parse_allele(text: Integers, offset: np.uint64) -> tuple[np.uint64, float]:
    if text[offset] == _DOT:
        return offset + _ONE, np.nan
    offset, value, scale = _parse_digits(text, offset, 0.0)
    return offset, value if scale > 1 else np.nan


@compile_without_refcounts
def parse_vcf_field(
    text: Integers, field_index: int, is_call: bool, missing_value: float, values: Floats
) -> tuple[bool, int, int]:
    """Fill values[:, sample] from one FORMAT field of a VCF line's sample columns, within its bounds.

    `text` must end in a tab, the sentinel of every loop. Return whether all values are well formed, the
    number of samples parsed, and the maximum number of values per sample.
    """
    separators = (_SLASH, _BAR) if is_call else (_COMMA, _COMMA)
    offset, sample, width = np.uint64(0), 0, 1
    while offset < len(text):
        skipped_count = value_count = 0
        while skipped_count < field_index and text[offset] != _TAB:
            skipped_count, offset = skipped_count + (text[offset] == _COLON), offset + _ONE
        if is_call and (text[offset] == _SLASH or text[offset] == _BAR):
            offset += _ONE  # VCF 4.4 may phase the first allele too.
        while True:
            offset, value = _parse_allele(text, offset) if is_call else _parse_decimal(text, offset)
            if value_count < values.shape[0] and sample < values.shape[1]:
                values[np.uint64(value_count), np.uint64(sample)] = (
                    missing_value if np.isnan(value) else value
                )
            value_count += 1
            if text[offset] != separators[0] and text[offset] != separators[1]:
                break
            offset += _ONE
        if text[offset] != _TAB and text[offset] != _COLON:
            return False, sample, width
        while text[offset] != _TAB:
            offset += _ONE
        offset, sample, width = offset + _ONE, sample + 1, max(width, value_count)
    return True, sample, width


@compile_kernel
def decode_biallelic_lines(
    text: Integers, bounds: Integers, missing_is_reference: bool, values: Integers
) -> Integers:
    """Return each line's status, and fill consecutive rows of `values` with the decoded ones, in 1/UNIT.

    This is the fast path of `vcf_dosages.compute_dosages`, for one ALT allele and haploid or diploid GT or
    DS. It reports no error: any other line is UNDECODED.
    """
    statuses, row = np.full(len(bounds), UNDECODED, np.uint8), 0
    for line in range(len(bounds)):
        tabs, sample_count = bounds[line], values.shape[1]
        offset, end = tabs[_FORMAT_END] + 1, tabs[LINE_END]
        if offset > end or not _is_single_sequence(text[tabs[_ALT_END - 1] + 1 : tabs[_ALT_END]]):
            continue
        gt_index, ds_index, has_fallback = _locate_fields(text[tabs[_INFO_END] + 1 : tabs[_FORMAT_END]])
        if gt_index > 0 or (ds_index < 0 and (gt_index < 0 or has_fallback)):
            continue
        first_sample = 0
        if ds_index < 0 and end - offset == 4 * sample_count - 1:
            # The last cell does not end in a tab, and is left to the variable-width loop.
            cells = text[offset : end - 3].view(np.uint32)
            if _decode_fixed_width_calls(cells, missing_is_reference, values[row]):
                first_sample, offset = sample_count - 1, end - 3
        statuses[line] = _decode_cells(
            text[offset:],
            np.uint64(end - offset),
            gt_index == 0,
            ds_index,
            has_fallback,
            missing_is_reference,
            values[row, first_sample:],
        )
        row += statuses[line] != UNDECODED
    return statuses


@compile_without_refcounts
def _is_single_sequence(alt: Integers) -> bool:
    letter_count = 0
    for character in alt:
        letter_count += _A <= character | _LOWER_CASE <= _Z
    return letter_count == len(alt) > 0


@compile_without_refcounts
def _locate_fields(keys: Integers) -> tuple[int, int, bool]:
    """Return the first indices of GT and DS in FORMAT, or -1, and whether it has HDS or GP."""
    gt_index, ds_index, has_fallback = -1, -1, False
    field_index = key = key_length = 0
    for offset in range(len(keys) + 1):
        if offset < len(keys) and keys[offset] != _COLON:
            key, key_length = (key << 8 | keys[offset]) & 0xFFFFFF, key_length + 1
            continue
        if key == _GT and key_length == 2 and gt_index < 0:
            gt_index = field_index
        if key == _DS and key_length == 2 and ds_index < 0:
            ds_index = field_index
        has_fallback |= (key == _GP and key_length == 2) or (key == _HDS and key_length == 3)
        field_index, key, key_length = field_index + 1, 0, 0
    return gt_index, ds_index, has_fallback


@compile_without_refcounts
def _decode_fixed_width_calls(cells: Integers, missing_is_reference: bool, values: Integers) -> bool:
    """Decode cells such as `0|1<tab>`, as little-endian words. Return False if any has another form."""
    is_valid, missing_value = True, np.uint32(0 if missing_is_reference else MISSING)
    # No branches, so that the loop is vectorised.
    for sample in range(len(cells)):
        cell = cells[sample]
        first, separator = np.uint8(cell), np.uint8(cell >> 8)
        second, terminator = np.uint8(cell >> 16), np.uint8(cell >> 24)
        is_valid &= (
            ((first | 1 == _ZERO + 1) | (first == _DOT))
            & ((second | 1 == _ZERO + 1) | (second == _DOT))
            & ((separator == _SLASH) | (separator == _BAR))
            & (terminator == _TAB)
        )
        # The code of '.' is even, like that of '0'.
        dosage = np.uint32(((first & 1) + (second & 1)) * UNIT)
        values[sample] = dosage | (missing_value if (first == _DOT) | (second == _DOT) else np.uint32(0))
    return is_valid


@_compile_inline
def _is_field_end(text: Integers, offset: np.uint64, end: np.uint64) -> bool:
    return text[offset] == _TAB or text[offset] == _COLON or offset == end


@compile_without_refcounts
def _decode_cells(
    text: Integers,
    end: np.uint64,
    has_gt: bool,
    ds_index: int,
    has_fallback: bool,
    missing_is_reference: bool,
    values: Integers,
) -> int:
    """Fill `values` from the cells in text[:end], and return the status. text[end] must be whitespace."""
    offset, status = np.uint64(0), DECODED
    for sample in range(len(values)):
        if offset > end:
            return UNDECODED
        ploidy = alt_count = missing_count = 0
        while has_gt:
            allele = text[offset]
            if ploidy == 2 or not (allele | 1 == _ZERO + 1 or allele == _DOT):
                return UNDECODED
            offset, ploidy = offset + _ONE, ploidy + 1
            alt_count, missing_count = alt_count + (allele & 1), missing_count + (allele == _DOT)
            if text[offset] != _SLASH and text[offset] != _BAR:
                if not _is_field_end(text, offset, end):
                    return UNDECODED
                break
            offset += _ONE
        stated_dosage = np.nan
        if ds_index >= 0:
            skipped_count = 0
            while skipped_count < ds_index and offset < end and text[offset] != _TAB:
                skipped_count, offset = skipped_count + (text[offset] == _COLON), offset + _ONE
            offset, stated_dosage = _parse_decimal(text, offset)
            if not _is_field_end(text, offset, end):
                return UNDECODED
        scale = 2 if ploidy == 1 else 1
        if np.isnan(stated_dosage):
            if has_fallback:
                return UNDECODED
            is_missing = not has_gt or (missing_count > 0 and not missing_is_reference)
            values[sample] = MISSING if is_missing else alt_count * scale * UNIT
        else:
            if missing_count == ploidy:  # GT does not show the ploidy.
                if has_fallback or ploidy == 1:
                    return UNDECODED
                status = DECODED_AS_DIPLOID
            dosage = np.float32(stated_dosage) * np.float32(scale)
            if not 0 <= dosage <= 2:
                return UNDECODED
            values[sample] = quantize_dosage(dosage)
        while offset < end and text[offset] != _TAB:
            offset += _ONE
        offset += _ONE
    return status if offset == end + _ONE else UNDECODED
