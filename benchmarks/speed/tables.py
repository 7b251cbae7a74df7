"""Markdown tables, printed row by row as the timings finish."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.speed.harness import Timing


class Agreement(NamedTuple):
    is_within_tolerance: bool
    text: str


def check_tolerance(label: str, differences: ArrayLike, tolerance: float) -> Agreement:
    """Empty `differences`, or a NaN from a result that one tool lacks, count as a disagreement."""
    magnitudes = np.abs(np.asarray(differences, float))
    largest = magnitudes.max() if magnitudes.size else np.nan
    return Agreement(bool(largest <= tolerance), f"{label} {largest:.2g} (limit {tolerance:g})")


def combine_agreements(*agreements: Agreement) -> Agreement:
    return Agreement(
        all(agreement.is_within_tolerance for agreement in agreements),
        "; ".join(agreement.text for agreement in agreements),
    )


@dataclass(frozen=True)
class Comparison:
    COLUMNS: ClassVar = (
        *("Stage", "Peer", "Peer, s", "prsflow, s", "Ratio", "Target"),
        *("Peak MB, peer / prsflow", "Agreement"),
    )

    stage: str
    peer: str
    peer_timing: Timing
    prsflow_timing: Timing
    target: float | None
    agreement: Agreement

    def format_cells(self) -> list[str]:
        ratio = self.peer_timing.seconds / self.prsflow_timing.seconds
        target = f"{self.target:g}x, {'met' if ratio >= self.target else 'MISSED'}" if self.target else "none"
        return [
            *(self.stage, self.peer, f"{self.peer_timing.seconds:.2f}", f"{self.prsflow_timing.seconds:.2f}"),
            *(
                f"{ratio:.1f}x",
                target,
                f"{self.peer_timing.megabytes:,.0f} / {self.prsflow_timing.megabytes:,.0f}",
            ),
            f"{'agrees' if self.agreement.is_within_tolerance else 'DIFFERS'}: {self.agreement.text}",
        ]


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
