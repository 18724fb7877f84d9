"""`agent-r1 check`: try a run on a small sample, and say whether it can learn and what it will cost."""

import argparse

from agent_r1.config.load import load_config
from agent_r1.errors import reporting_errors
from agent_r1.trainer.sweep import sweep_configs


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 check", description="Try a run on a small sample. It stores none.")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for train")
    parser.add_argument("--conf", metavar="FILE", help="as for train")
    parser.add_argument("-m", "--multirun", action="store_true", help="check each run of a sweep")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    given = args.overrides, args.conf
    configs = list(sweep_configs(*given).values()) if args.multirun else [load_config(*given)]
    from agent_r1.trainer.check import check_run  # It loads torch.

    for config in configs:
        check_run(config)
