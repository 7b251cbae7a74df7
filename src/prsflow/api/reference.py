"""Write the Python API's reference page from its docstrings. `make docs` runs this."""

import inspect
import re
import sys
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from typing import Any

import prsflow
from prsflow.core.files import write_text

_INTRODUCTION = """# Python API

<!-- Written by `make docs` from the docstrings in src/prsflow/api/. -->

The functions run the same code as the workflow, on data frames and arrays. They print how their inputs were
interpreted, and raise `prsflow.InputError` for invalid ones. Importing prsflow changes no global state.

From genotypes to a ROC curve, after `prsflow simulate --output simulated`:

```python
import pandas as pd

import prsflow

samples = pd.read_csv("simulated/phenotypes.tsv", sep="\\t")
discovery = samples.sample(frac=0.8, random_state=1)
target = samples.drop(discovery.index)

genotypes = prsflow.read_genotypes("simulated/cohort.bed")
gwas = prsflow.run_gwas(genotypes, discovery, "t2d", "binary", covariates=["age", "sex"])
weights = prsflow.fit_weights(genotypes, gwas)
target = target.merge(prsflow.compute_scores(genotypes, weights))
result = prsflow.evaluate(target, "t2d", "binary", "score", covariates=["age", "sex", "ancestry"])
result.plot("roc")
```

This split is the caller's: `run_study` also keeps relatives on one side, and adjusts the evaluation for PCs.
In the examples below, `samples` is that table with a score column `prs`.
"""


def list_documented_objects() -> Iterator[tuple[str, Any]]:
    """Yield every public function, class and method, with its qualified name."""
    objects = {name: getattr(prsflow, name) for name in prsflow.__all__ if name != "InputError"}
    for name, value in sorted(objects.items(), key=lambda item: inspect.isclass(item[1])):
        yield f"prsflow.{name}", value
        for method_name, method in vars(value).items() if inspect.isclass(value) else ():
            if inspect.isfunction(method) and not method_name.startswith("_"):
                yield f"{name}.{method_name}", method


def render_reference_page() -> str:
    return "\n".join([_INTRODUCTION, *(_render_object(*item) for item in list_documented_objects())])


def _render_object(name: str, value: Any) -> str:
    description, *sections = re.split(r"\n(Args|Attributes|Returns|Example):\n", str(inspect.getdoc(value)))
    blocks = [f"## `{name}`", description.strip()]
    for title, text in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            blocks.append(f"```pycon\n{text.strip()}\n```")
        elif title == "Returns":
            blocks.append(f"**Returns:** {text.strip()}")
        else:
            entries = dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", text).strip().splitlines())
            blocks.append(_render_table(entries, value if title == "Args" else None))
    return "\n\n".join(blocks) + "\n"


def _render_table(descriptions: dict[str, str], function: Any) -> str:
    if function is None:
        rows = [f"| `{name}` | {text} |" for name, text in descriptions.items()]
        return "\n".join(["| Attribute | Meaning |", "|---|---|", *rows])
    rows = []
    for name, parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.items():
        if name != "self":
            default = "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`"
            rows.append(f"| `{name}` | {default} | {descriptions[name]} |")
    return "\n".join(["| Parameter | Default | Meaning |", "|---|---|---|", *rows])


if __name__ == "__main__":
    write_text(sys.argv[1], render_reference_page())
