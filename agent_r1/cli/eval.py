"""`agent-r1 eval`: evaluate a model, a checkpoint or an endpoint on a data set."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from agent_r1.cli.common import positive
from agent_r1.config.effects import effect_of
from agent_r1.config.fields import Effect
from agent_r1.config.load import AGENT, as_override, read_overrides, resolve_config
from agent_r1.config.recipe import installed_recipes
from agent_r1.config.schema import Config
from agent_r1.config.secrets import hidden_in_errors
from agent_r1.data.catalog import dataset_overrides
from agent_r1.data.demonstrations import can_roll_out
from agent_r1.data.task_split import History, Split, split_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.errors import DataError, Notify, reporting_errors
from agent_r1.runs.code import UserCode
from agent_r1.runs.folder import RunFolder, run_of
from agent_r1.runs.manifest import Changes, Manifest
from agent_r1.runs.reward_scales import scales_at
from agent_r1.runs.seen_tasks import history_of
from agent_r1.runs.source_files import reload_edited_modules
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.weights import ADAPTER, POLICY, named_models, weight_fingerprints
from agent_r1.services.endpoint import Endpoint
from agent_r1.trainer.evaluation import evaluate, with_trained_policy

VALIDATION = "actor_rollout_ref.rollout.val_kwargs"
OF_THE_MODEL = (POLICY, ADAPTER)
CONCURRENCY = 64


def build_parser() -> argparse.ArgumentParser:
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
    parser.add_argument("--split", choices=["val", "train"], default="val", help="train gives episodes to imitate")
    parser.add_argument("--max-examples", type=positive, help="only a fixed sample of so many tasks")
    parser.add_argument("--attempts", type=positive, help="per task, for pass@k; above 1 they sample at temperature 1")
    parser.add_argument("--concurrency", type=positive, help=f"episodes in flight (default: {CONCURRENCY})")
    parser.add_argument("--output", type=Path, help="the run folder (default: a new one under runs/eval)")
    return parser


def main(argv: list[str]) -> int:
    parser = build_parser()
    args = parser.parse_intermixed_args(argv)
    if args.base_url and not args.model:
        parser.error("--base-url needs --model, the model's name at that endpoint")
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    path = Path(args.dataset).expanduser()
    run = RunFolder(path) if args.dataset not in installed_recipes() and (path / "run.json").is_file() else None
    endpoint = Endpoint(args.base_url, args.model, args.api_key_env) if args.base_url else None
    config = _configure(args, run)
    data_name = "" if run and not args.model else f"{path.stem}-"
    name = re.sub(r"[^\w-]", "_", data_name + Path(config.actor_rollout_ref.model.path).name) or "run"
    if endpoint is None:
        config = with_trained_policy(config, keeps_adapter=ADAPTER in read_overrides(args.overrides), is_run=bool(run))
    with hidden_in_errors(config._secrets):
        reload_edited_modules()
        scorers, terminal = check_agent(config), Terminal()
        models = {} if endpoint else {key: own for key, own in named_models(config).items() if key in OF_THE_MODEL}
        split = _tasks(config, args, history_of(models.values(), run), terminal.say)
        manifest = Manifest.of(config, split, UserCode(config, split.val).fingerprints(), weight_fingerprints(models))
        scales = None
        if run and not _changes_since(run, manifest, config, split).may_change_rewards:
            scales = scales_at(run.path, max(run.checkpoint_steps(), default=0))
        elif not run and models and (trained := run_of(Path(models[POLICY]))):
            _note_another_agent(trained, config, split)
        folder = RunFolder(args.output or RunFolder(Path("runs/eval")).unused_subfolder(name))
        evaluate(config, split, manifest, folder, endpoint, scorers, scales)


def _configure(args: argparse.Namespace, run: RunFolder | None) -> Config:
    flags = {
        f"{AGENT}.default_agent_flow": args.agent,
        f"{AGENT}.evaluator": args.evaluator,
        f"{AGENT}.max_concurrency": args.concurrency,
        POLICY: os.path.expanduser(args.model) if args.model else run and str(run.path),
        f"{VALIDATION}.n": args.attempts,
        "data.val_max_samples": args.split == "val" and args.max_examples,
    }
    chosen = [as_override(key, value) for key, value in flags.items() if value]
    defaults: dict[str, Any] = {f"{AGENT}.max_concurrency": CONCURRENCY}
    # With --split train, the same tasks must be held out as in a run.
    defaults |= {"data.val_max_samples": -1} if args.split == "val" else {}
    # The cpu profile's prompts and lengths are cut down for a tiny model.
    defaults |= {"profile": "gpu"} if args.base_url else {}
    overrides = [*([] if run else dataset_overrides(args.dataset)), *chosen, *args.overrides]
    config = resolve_config(overrides, args.conf or (run.path / "config.yaml" if run else None), defaults=defaults)
    sampling = config.actor_rollout_ref.rollout.val_kwargs
    if (args.attempts or 1) > 1 and f"{VALIDATION}.temperature" not in read_overrides(args.overrides):
        sampling.temperature = sampling.temperature or 1.0
    return config


def _tasks(config: Config, args: argparse.Namespace, history: History, notify: Notify) -> Split:
    """A split whose `val` holds the tasks to roll out, even with `--split train`."""
    split = split_tasks(config, notify, history, only_validation=args.split == "val")
    if args.split == "train":
        split = split.of_training_tasks(args.max_examples or -1)
    split.val = [task for task in split.val if can_roll_out(task, config)]
    if not split.val:
        raise DataError(f"{args.dataset} has no validation tasks. Give a data set, with --model and --conf.")
    return split


def _changes_since(run: RunFolder, manifest: Manifest, config: Config, split: Split) -> Changes:
    """What has changed in the flow and the reward since the run. Any change is added to the split's notes."""
    if (stored := run.manifest()) is None:
        return Changes()
    others = stored.other_settings(config, manifest.settings)
    named = {key: pair for key, pair in others.items() if effect_of(key) is Effect.BOTH and key not in OF_THE_MODEL}
    if changes := Changes(named, stored.other_code(manifest.code or {}, removed_too=False)):
        split.notes.append(f"The run's own figures were measured before this changed: {changes}.")
    return changes


def _note_another_agent(run: RunFolder, config: Config, split: Split) -> None:
    others = stored.other_settings(config) if (stored := run.manifest()) else {}
    if key := next((key for key in ("recipe.name", "recipe.mode", f"{AGENT}.default_agent_flow") if key in others), ""):
        split.notes.append(
            f"This model was trained with {key}={others[key][0]}, and is now measured with {others[key][1]}. "
            f"For the settings of its run, add --conf {run.path / 'config.yaml'}"
        )
