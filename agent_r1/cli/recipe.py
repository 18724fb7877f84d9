"""`agent-r1 recipe`: write a new recipe, or check one without training."""

import argparse
from pathlib import Path

from agent_r1.cli.scaffold.new import KINDS, write_recipe
from agent_r1.config.load import load_config, quoted
from agent_r1.errors import reporting_errors


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 recipe", description="Write a new recipe, or check one.")
    actions = parser.add_subparsers(dest="action", required=True)
    new = actions.add_parser("new", help="write a working recipe, its scripts and a test under the current folder")
    new.add_argument("name", help="lower-case, like my_task")
    new.add_argument("--kind", choices=KINDS, default=KINDS[0], help="what to start from (default: %(default)s)")
    check = actions.add_parser("check", help="as `agent-r1 check recipe=NAME`, but a lack of signal only warns")
    check.add_argument("name")
    check.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as for train")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    if args.action == "new":
        return reporting_errors(lambda: _new(args.name, args.kind))
    return reporting_errors(lambda: _check(args.name, args.overrides))


def _check(name: str, overrides: list[str]) -> None:
    config = load_config([*overrides, f"recipe={quoted(name)}"])
    from agent_r1.trainer.check import check_run  # It loads torch.

    check_run(config, needs_signal=False)


def _new(name: str, kind: str) -> None:
    paths = write_recipe(name, kind, Path())
    print("Wrote", *sorted(path for path in paths if path.name != "__init__.py"), sep="\n  ")
    print(f"recipes/{name}/README.md says what to edit. It works as it is:")
    print(f"  agent-r1 recipe check {name}\n  bash examples/{name}/run_grpo.sh")
