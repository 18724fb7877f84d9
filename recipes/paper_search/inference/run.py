"""Search for papers with a model, and write a file per query. The same command resumes where it stopped."""

import argparse
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from agent_r1 import Task, load_config
from agent_r1.config.load import flat_settings
from agent_r1.config.schema import Config
from agent_r1.data.tasks import row_errors
from agent_r1.errors import RunError, reporting_errors
from agent_r1.runs.folder import policy_folder
from agent_r1.services.endpoint import Endpoint
from agent_r1.trainer.evaluation import roll_out
from recipes.paper_search.data_preprocess.rows import DATA_SOURCE, Query, prepare_row, read_queries
from recipes.paper_search.inference.evaluation import evaluate, show
from recipes.paper_search.inference.results import PLAN_FILE, Plan, load, sample_path, save, save_sample
from recipes.paper_search.paper_search_agent_flow import ON_POOL

ROLLOUT = "actor_rollout_ref.rollout"
DECIDING_KEYS = (
    *("recipe.", "actor_rollout_ref.model.path", "data.max_prompt_length", "data.max_response_length"),
    *(f"{ROLLOUT}.agent.max_steps", f"{ROLLOUT}.val_kwargs.", "trainer.seed"),
)


def _configure(args: argparse.Namespace) -> Config:
    # The cpu profile's prompts and lengths are cut down for a tiny model.
    overrides = ["recipe=paper_search", *(["profile=gpu", "recipe.selector_device=cpu"] if args.base_url else [])]
    one_each = [f"{ROLLOUT}.val_kwargs.n=1", f"{ROLLOUT}.agent.max_concurrency={args.concurrency}"]
    config = load_config([*overrides, *args.overrides, *one_each])
    if args.model:
        folder = Path(args.model).expanduser()
        is_local = folder.is_dir() and not args.base_url
        config.actor_rollout_ref.model.path = str(policy_folder(folder).resolve()) if is_local else args.model
    return config


def _deciding_settings(config: Config) -> dict[str, Any]:
    resources = yaml.safe_load(Path(__file__).parents[1].joinpath("base.yaml").read_bytes())["resources"]
    settings = flat_settings(config)
    return {key: value for key, value in settings.items() if key.startswith(DECIDING_KEYS) and key not in resources}


def _locked(folder: Path) -> AbstractContextManager[Any]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise RunError(f"Another run is using {folder}. Stop it, or choose another --output.") from None


def _claim(folder: Path, plan: Plan) -> None:
    """Write the plan to the folder, or raise if that holds results of other queries or settings."""
    if any(folder.glob("sample_*.json")):
        if not (folder / PLAN_FILE).exists():
            raise RunError(f"{folder} holds results but no {PLAN_FILE}. Choose another --output.")
        earlier = load(folder / PLAN_FILE, Plan)
        changed = [f"{key}={old}" for key, old in earlier.settings.items() if plan.settings.get(key, old) != old]
        if changed or earlier.queries != plan.queries:
            raise RunError(
                f"{folder} holds results for {', '.join(changed) or 'other queries'}. Choose another --output."
            )
    save(folder / PLAN_FILE, plan)


def _task(index: int, query: Query, config: Config, args: argparse.Namespace) -> Task:
    with row_errors(str(args.queries), f"query {index + 1}"):
        row = prepare_row(query.row(index), config.recipe)
    row[ON_POOL] = partial(save_sample, sample_path(args.output, index))
    return Task(str(index), row["prompt"], DATA_SOURCE, query.answers or None, row)


def _search(tasks: list[Task], config: Config, args: argparse.Namespace) -> None:
    endpoint = Endpoint(args.base_url, args.model, args.api_key_env) if args.base_url else None
    if errors := [episode.error for episode in roll_out(config, tasks, endpoint) if episode.error]:
        raise RunError(f"{len(errors)} queries failed, as with: {errors[-1]}\nRun the same command again to resume.")


def run(args: argparse.Namespace) -> None:
    config, queries = _configure(args), read_queries(args.queries)
    tasks = [_task(index, query, config, args) for index, query in enumerate(queries)]
    with _locked(args.output):
        _claim(args.output, Plan(settings=_deciding_settings(config), queries=queries))
        left = [task for index, task in enumerate(tasks) if not sample_path(args.output, index).exists()]
        print(f"{len(left)} of {len(tasks)} queries to run. Results go to {args.output}")
        if left:
            _search(left, config, args)
        if any(query.answers for query in queries):
            show(evaluate(args.output))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for agent-r1 train")
    parser.add_argument("--queries", type=Path, required=True, help="PaSa's raw rows, or prepared ones")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--model", help="as for agent-r1 eval (default: the profile's)")
    parser.add_argument("--base-url", help="an OpenAI-compatible endpoint that serves --model")
    parser.add_argument("--api-key-env", default="OPENAI_API_KEY", help="the variable with that endpoint's key")
    parser.add_argument("--concurrency", type=int, default=64, help="queries in flight (default: 64)")
    args = parser.parse_intermixed_args(argv)
    if args.base_url and not args.model:
        parser.error("--base-url needs --model")
    if args.concurrency < 1:
        parser.error("--concurrency must be 1 or more")
    args.queries, args.output = args.queries.expanduser(), args.output.expanduser()
    return reporting_errors(lambda: run(args))


if __name__ == "__main__":
    sys.exit(main())
