"""The weight methods. Their order is that of their names and options in the config's schema."""

from pkgutil import resolve_name
from typing import Any

from prsflow.methods.base import WeightMethod

_CLASS_PATHS = (
    "prsflow.methods.clump_threshold:ClumpThreshold",
    "prsflow.methods.bayes:Bayes",
    "prsflow.methods.ensemble:Ensemble",
)

METHODS: dict[str, WeightMethod[Any]] = {
    method_class.name: method_class() for method_class in map(resolve_name, _CLASS_PATHS)
}
