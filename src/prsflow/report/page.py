"""report.html: a self-contained page, with no script and no network request."""

import base64
import math
import re
from functools import cache
from pathlib import Path

import jinja2

from prsflow.config.study import Study
from prsflow.core.files import write_text
from prsflow.domain.results import ResultTables
from prsflow.report import formatting, verdict
from prsflow.report.figure_index import get_figure_stems, list_withheld_figures
from prsflow.report.methods_text import build_methods_section
from prsflow.report.results import StudyResults

FILTERS = (
    formatting.capitalize_first,
    formatting.format_count,
    formatting.format_list,
    formatting.format_number,
    formatting.format_log_p_value,
    formatting.format_p_value,
    formatting.format_sample_count,
    formatting.format_percent,
    formatting.format_plural,
)


def write_report(
    path: str | Path,
    tables: ResultTables,
    study: Study,
    figures_directory: str | Path,
    versions: dict[str, str],
) -> None:
    """Write the page, embedding the figures that `draw_figures` made from the same `tables`."""
    results = StudyResults.from_exact_tables(tables, study)

    def load_images(subject: StudyResults) -> dict[str, str]:
        stems = get_figure_stems(subject)
        return {figure: encode_svg(Path(figures_directory, f"{stem}.svg")) for figure, stem in stems.items()}

    methods = build_methods_section(results, versions)
    page = _render_results(
        "report.html", results, load_images=load_images, methods=methods, versions=versions
    )
    write_text(path, page)


def render_summary_html(tables: ResultTables, study: Study) -> str:
    """Return each trait's verdict and main metrics as an HTML fragment for a notebook, with no styles."""
    return _render_results("summary.html", StudyResults.from_exact_tables(tables, study))


def _render_results(name: str, results: StudyResults, **variables: object) -> str:
    return render_template(
        name,
        results=results,
        study=results.study,
        min_cell_count=results.study.min_cell_count,
        singular_noun=results.singular_noun,
        plural_noun=results.plural_noun,
        **variables,
    )


def render_template(name: str, /, **variables: object) -> str:
    """Render templates/`name` with HTML escaping, and without its indentation."""
    return re.sub(r"\n\s+", "\n", _create_environment().get_template(name).render(variables))


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prsflow.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {function.__name__: function for function in FILTERS}
    environment.filters["strip_directories"] = _strip_directories
    environment.tests["finite"] = math.isfinite
    environment.globals |= {
        "Estimate": formatting.Estimate,
        "format_metric": formatting.format_metric,
        "format_number": formatting.format_number,
        "format_percent": formatting.format_percent,
        "summarize_trait": verdict.summarize_trait,
        "classify_evidence": verdict.classify_evidence,
        "has_detected_overlap": verdict.has_detected_overlap,
        "has_unknown_overlap": verdict.has_unknown_overlap,
        "list_withheld_figures": list_withheld_figures,
        "ALPHA": verdict.ALPHA,
        "EVIDENCE_LABELS": verdict.EVIDENCE_LABELS,
    }
    return environment


def encode_svg(svg_path: Path) -> str:
    """Encode an SVG file for `<img>`, which unlike inline SVG isolates its ids and styles."""
    compact = re.sub(rb"\s*\n\s*", b" ", svg_path.read_bytes())
    return "data:image/svg+xml;base64," + base64.b64encode(compact).decode()


def _strip_directories(text: str) -> str:
    """Reduce absolute paths in `text` to their file names, because the page is shared."""
    return re.sub(r"""(?<![^\s'"`(])/(?:[^\s/]+/)+(?=[^\s/])""", "", text)
