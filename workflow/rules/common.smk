from prsflow.core.errors import handle_input_errors
from prsflow.workflow.plan import DEMO_FILES, Plan, prepare_launcher, select_study

prepare_launcher()
with handle_input_errors():
    config_paths = workflow.overwrite_configfiles if workflow.modifier.is_main_snakefile() else []
    plan = Plan(select_study(config, config_paths, demo=workflow.source_path("../../config/config.yaml")))
    if workflow.is_main_process and not workflow.output_settings.dryrun:
        plan.prepare_output_directory(config_paths)

study, requirements, estimates, get_path = plan.study, plan.requirements, plan.estimates, plan.get_path
CRITICAL_PATH = 1  # The priority of the rules on the longest chain. The others fill idle cores.
ENVIRONMENT = "../../envs/prsflow.yaml"


report: "../report/workflow.rst"


wildcard_constraints:
    shard=r"\d+",
    file=r"\d+",
    trait=plan.trait_pattern,
    score=plan.sumstats_pattern,
