import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import prsflow

REGISTRY_LINE = '    "prsflow.methods.top_variants:TopVariants",\n'
METHOD_MODULE = """
from pydantic import Field

from prsflow.methods.base import MethodOptions, MethodRequirements, WeightMethod


class TopVariantsOptions(MethodOptions):
    top_count: int = Field(default=10, ge=1)


class TopVariants(WeightMethod[TopVariantsOptions]):
    name = "top_variants"
    description = "selecting the most significant variants"
    options_class = TopVariantsOptions

    def get_requirements(self, options):
        return MethodRequirements(gwas=True)

    def fit(self, context, name, options):
        from prsflow.domain.results import ResultTables
        from prsflow.domain.weights import Weights

        statistics = context.get_training_gwas(name).statistics
        top = statistics.nlargest(options.top_count, "neg_log10_p").sort_values("variant_index")
        columns = top["variant_index"], top["beta"], top["frequency"]
        return Weights.from_effects(*(column.to_numpy() for column in columns)), ResultTables()
"""
FIT_SCRIPT = """
import json
import sys
from pathlib import Path

from prsflow.config.study import Study

scores = {"top": {"method": "top_variants", "top_count": 7}, "combined": {"method": "ensemble"}}
study = Study.model_validate({"traits": {"trait": {"type": "quantitative"}}, "scores": scores})
assert study.requirements.gwas_traits == ["trait"]
assert "numpy" not in sys.modules

import numpy as np
import pytest

from prsflow.domain.traits import DISCOVERY, TUNING, TrainingTrait
from prsflow.gwas.association import run_gwas
from prsflow.methods.fitting import fit_weights
from tests.methods import cohorts

with pytest.raises(ValueError, match="`top_count` is for `method: top_variants` only"):
    Study.model_validate({"scores": {"other": {"method": "bayes", "top_count": 7}}})

counts = cohorts.simulate_ld_counts(60, 300, 1)
genotypes = cohorts.create_mapped_genotypes(counts, 1)
data = cohorts.simulate_trait(cohorts.simulate_genetic_values(counts, 3, 0.5, 1), 2)
trait = TrainingTrait(data, np.repeat([DISCOVERY, TUNING], [200, 100]))
discovery, training = run_gwas(genotypes, np.arange(60), [trait.discovery, data], 1)
result = fit_weights(
    genotypes=genotypes,
    ld=cohorts.compute_ld(Path.cwd(), genotypes, with_correlations=False),
    scores=study.scores,
    trait=trait,
    discovery=discovery,
    training=training,
    external_statistics={},
    external_weights={},
    seed=1,
    threads=1,
)
score = study.scores["top"]
output = {
    "expected": sorted(training.nlargest(7, "neg_log10_p")["variant_index"]),
    "variants": {name: weights.variant_indices.tolist() for name, weights in result.weights.items()},
    "candidates": list(result.tables["ensemble"]["candidate"]),
    "description": score.weight_method.describe(score, "this GWAS"),
}
print(json.dumps(output))
"""


def test_a_method_is_added_by_one_module_and_one_registry_line(tmp_path):
    package = tmp_path / "prsflow"
    shutil.copytree(Path(prsflow.__file__).parent, package)  # With its kernel cache, to avoid compiling.
    (package / "methods/top_variants.py").write_text(METHOD_MODULE)
    registry = package / "methods/registry.py"
    registry.write_text(registry.read_text().replace('",\n)\n', f'",\n{REGISTRY_LINE})\n'))

    search_path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    process = subprocess.run(
        [sys.executable, "-c", FIT_SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
        check=False,
    )

    assert process.returncode == 0, process.stderr
    output = json.loads(process.stdout)
    assert output["variants"] == {"top": output["expected"], "combined": output["expected"]}
    assert output["candidates"] == ["top"]
    assert output["description"] == "learned from this GWAS by selecting the most significant variants"
