"""How well does a polygenic score really predict?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prsflow.core.errors import InputError

if TYPE_CHECKING:
    from prsflow.api.evaluation import evaluate, run_study
    from prsflow.api.fitting import fit_weights, run_gwas
    from prsflow.api.genotypes import GenotypeDataset, compute_scores, read_genotypes
    from prsflow.api.model import Model, load_model
    from prsflow.api.results import Evaluation

__version__ = "0.2.0"
__all__ = [
    "Evaluation",
    "GenotypeDataset",
    "InputError",
    "Model",
    "compute_scores",
    "evaluate",
    "fit_weights",
    "load_model",
    "read_genotypes",
    "run_gwas",
    "run_study",
]
_MODULES = {
    "Evaluation": "results",
    "GenotypeDataset": "genotypes",
    "compute_scores": "genotypes",
    "evaluate": "evaluation",
    "fit_weights": "fitting",
    "read_genotypes": "genotypes",
    "run_gwas": "fitting",
    "Model": "model",
    "load_model": "model",
    "run_study": "evaluation",
}


def __getattr__(name: str) -> Any:
    """Import the numerical libraries on first use, so that commands and jobs start quickly."""
    if name not in _MODULES:
        raise AttributeError(f"module 'prsflow' has no attribute '{name}'")
    return getattr(import_module(f"prsflow.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
