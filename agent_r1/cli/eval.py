"""agent-r1 eval"""

import argparse
import os
import re
from pathlib import Path

from agent_r1.cli.common import positive, reporting_errors
from agent_r1.config.keys import flatten
from agent_r1.config.load import AGENT, load_config, quoted
from agent_r1.config.recipe import installed_recipes
from agent_r1.config.schema import Config
from agent_r1.data.catalog import dataset_overrides
from agent_r1.data.demonstrations import is_playable
from agent_r1.data.tasks import load_tasks, load_validation_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.errors import DataError
from agent_r1.runs.folder import RunFolder, policy_folder, run_of
from agent_r1.runs.seen_tasks import held_out_by, trained_keys, warn_of_leak
from agent_r1.runs.terminal import Terminal
from agent_r1.services.endpoint import Endpoint
from agent_r1.trainer.evaluation import WITHOUT_TRAINING, evaluate


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 eval", description="Measure a model with an agent on a data set.")
    parser.add_argument(
        "dataset",
        help="a run (with its own settings and model), a recipe, a task file, or a Hugging Face repository or folder",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for train")
    parser.add_argument("--conf", metavar="FILE", help="as for train")
    parser.add_argument("--agent", help="a name from `agent-r1 agent list`, or module:object (default: the recipe's)")
    parser.add_argument("--evaluator", help="likewise")
    parser.add_argument("--model", help="a model, a run folder or a checkpoint; with --base-url, its name there")
    parser.add_argument("--base-url", help="an OpenAI-compatible endpoint, such as http://localhost:8000/v1")
    parser.add_argument("--api-key-env", default="OPENAI_API_KEY", help="the variable that holds the endpoint's key")
    parser.add_argument("--max-examples", type=positive, help="only the first so many tasks")
    parser.add_argument("--attempts", type=positive, help="per task, for pass@k; above 1 they sample at temperature 1")
    parser.add_argument("--concurrency", type=positive, default=64, help="episodes in flight")
    parser.add_argument("--output", type=Path, help="the run folder (default: a new one under runs/eval)")
    return parser


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.base_url and not args.model:
        parser.error("--base-url needs --model, the model's name at that endpoint")
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    run = Path(args.dataset).expanduser()
    is_run = args.dataset not in installed_recipes() and (run / "run.json").is_file()
    if is_run:
        args.conf, args.model = args.conf or run / "config.yaml", args.model or str(run)
    endpoint = Endpoint(args.base_url, args.model, args.api_key_env) if args.base_url else None
    flags = {
        # The cpu profile's prompts and lengths are cut down for a tiny model.
        "profile": "gpu" if endpoint and not is_run else None,
        f"{AGENT}.default_agent_flow": args.agent,
        f"{AGENT}.evaluator": args.evaluator,
        f"{AGENT}.max_concurrency": args.concurrency,
        "actor_rollout_ref.model.path": args.model and os.path.expanduser(args.model),
        "actor_rollout_ref.rollout.val_kwargs.n": args.attempts,
        "actor_rollout_ref.rollout.val_kwargs.temperature": 1.0 if (args.attempts or 1) > 1 else None,
        # A run's own value decides which tasks it held out.
        "data.val_max_samples": None if is_run else args.max_examples or -1,
    }
    chosen = [f"{key}={quoted(value) if isinstance(value, str) else value}" for key, value in flags.items() if value]
    dataset = [] if is_run else dataset_overrides(args.dataset)
    config = load_config([*dataset, *chosen, *args.overrides, *WITHOUT_TRAINING], args.conf)
    model = config.actor_rollout_ref.model
    if not (args.agent or args.conf):
        _warn_of_another_agent(config, Path(model.path))
    scorers = check_agent(config)
    if is_run:
        tasks = load_tasks(config, print, held_out_by(RunFolder(run)))[1][: args.max_examples]
    else:
        tasks = load_validation_tasks(config, print, held_out_by(run_of(Path(model.path))))
    tasks = [task for task in tasks if is_playable(task, config)]
    if not tasks:
        raise DataError(f"The run in {run} has no validation tasks. Give a data set, with --model and --conf.")
    data_name = "" if is_run and args.model == str(run) else f"{Path(args.dataset).stem}-"
    name = re.sub(r"[^\w-]", "_", data_name + Path(model.path).name) or "run"
    folder = RunFolder(args.output or RunFolder(Path("runs/eval")).unused_subfolder(name))
    if endpoint is None and Path(model.path).is_dir():
        model.path = str(policy_folder(Path(model.path)).resolve())
        if trained := run_of(Path(model.path)):
            config = trained.with_its_tool_format(config)
        warn_of_leak(tasks, trained_keys(Path(model.path), tasks), "This model was trained", Terminal().warn)
    evaluate(config, tasks, folder, endpoint, scorers)


def _warn_of_another_agent(config: Config, model: Path) -> None:
    if (run := run_of(model)) is None:
        return
    stored, current = run.settings(), flatten(config.model_dump(mode="json"))
    for key in ("recipe.name", "recipe.mode", f"{AGENT}.default_agent_flow"):
        if stored.get(key) != current.get(key):
            print(
                f"Warning: this model was trained with {key}={stored.get(key)}, and is now measured with "
                f"{current.get(key)}. For the settings of its run, add --conf {run.path / 'config.yaml'}"
            )
            return
