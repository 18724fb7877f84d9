"""`agent-r1 dataset`: list, pull or inspect data sets."""

import argparse
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

from agent_r1.config.load import resolve_config
from agent_r1.content import text_of
from agent_r1.data.catalog import dataset_overrides, recipe_data
from agent_r1.data.task_split import load_validation_tasks
from agent_r1.data.tasks import load_training_tasks
from agent_r1.errors import DataError, reporting_errors, suggest
from agent_r1.trajectory import Task

MAX_SHOWN_CHARACTERS = 2000
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def main(argv: list[str]) -> int:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if args.action == "inspect":
        # argparse leaves over the positional arguments that follow an option.
        args.arguments += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    if rest and args.action != "pull":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.action == "pull":
        options = [*(["--source", args.source] if args.source else []), *rest]
        return reporting_errors(lambda: _pull(args.recipe, args.local_save_dir, options))
    if args.action == "inspect":
        return reporting_errors(lambda: _inspect(args.arguments, args.conf, args.split, args.n))
    return reporting_errors(_list)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 dataset", description="List, pull or inspect data sets.")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="the recipes' data sets, and whether they were pulled")
    pull = actions.add_parser(
        "pull",
        help="prepare a recipe's data set",
        epilog="Further options, after the recipe's name, go to its preprocessing script.",
    )
    pull.add_argument("recipe")
    pull.add_argument("--source", help="a local copy of the raw data (default: download)")
    pull.add_argument(
        "--local_save_dir", type=Path, help="default: its recipe.data_dir, or else ~/.cache/agent_r1/datasets/RECIPE"
    )
    inspect = actions.add_parser("inspect", help="show the first tasks as a run reads them")
    inspect.add_argument(
        "arguments", nargs="*", metavar="DATASET | key=value", help="a recipe, file, folder or repository; overrides"
    )
    inspect.add_argument("--conf", metavar="FILE", help="a YAML file of settings, as for train")
    inspect.add_argument("--split", choices=["train", "val"], default="train")
    inspect.add_argument("-n", type=int, default=3, help="how many tasks to show (default: 3)")
    return parser


def _list() -> None:
    for data in recipe_data().values():
        files = [path.name for path in data.pulled_files]
        state = f"pulled to {data.folder} ({', '.join(files)})" if files else "not pulled"
        print(f"{data.name}: {state}\n    {data.summary}")


def _pull(name: str, folder: Path | None, options: list[str]) -> None:
    known = recipe_data()
    if name not in known:
        raise DataError(f"Unknown recipe '{name}'. {suggest(name, known)}")
    script = known[name].script
    if not script.is_file():
        raise DataError(f"The recipe {name} has nothing to pull, as there is no {script}.")
    folder = (folder or known[name].folder).expanduser().absolute()
    _run_script(script, [*options, "--local_save_dir", str(folder)])
    overrides = known[name].overrides_for(folder)
    advice = "To use it, add these overrides" if overrides else "A run that starts in this folder finds it with"
    print(f"{advice}:\n{shlex.join([f'recipe={name}', *overrides])}")


def _run_script(script: Path, arguments: list[str]) -> None:
    own_arguments, sys.argv = sys.argv, [str(script), *arguments]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.argv = own_arguments


def _inspect(arguments: list[str], conf: str | None, split: str, count: int) -> None:
    names = [word for word in arguments if "=" not in word or Path(word).exists()]
    if len(names) > 1 or not (arguments or conf):
        raise DataError("Name one data set: a recipe, a file, a folder or a repository. Or give --conf.")
    overrides = [word for word in arguments if word not in names]
    # Asking whether there is a GPU would load torch.
    config = resolve_config([*(dataset_overrides(names[0]) if names else []), *overrides], conf, lambda: "cpu")
    load = load_training_tasks if split == "train" else load_validation_tasks
    tasks = load(config, lambda message: print(message, file=sys.stderr))
    print(f"{len(tasks)} {'training' if split == 'train' else 'validation'} tasks, with profile={config.profile}")
    for task in tasks[: max(count, 0)]:
        print(f"\n{_describe(task)}")


def _describe(task: Task) -> str:
    fields = [(str(message["role"]), text_of(message["content"])) for message in task.messages]
    fields += [] if task.ground_truth is None else [("ground_truth", task.ground_truth)]
    fields += [(key, task.metadata[key]) for key in ("agent_name", "env_kwargs") if task.metadata.get(key)]
    fields.append(("columns", ", ".join(task.metadata)))
    lines = [f"{task.id} ({task.data_source})"]
    for name, value in fields:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        if len(text) > MAX_SHOWN_CHARACTERS:
            text = f"{text[:MAX_SHOWN_CHARACTERS]}... ({len(text)} characters)"
        lines.append(f"  {name}: " + text.replace("\n", "\n    "))
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], "\n".join(lines))
