"""The training command: python -m agent_r1.trainer.main_agent_ppo recipe=<task> algorithm=<name> [Hydra overrides]"""

import argparse
import sys

from agent_r1.config.load import load_config, to_yaml
from agent_r1.config.schema import Config
from agent_r1.errors import reporting_errors
from agent_r1.processes.garbage import collect_seldom
from agent_r1.runs.naming import run_directory
from agent_r1.trainer import train
from agent_r1.trainer.sweep import run_sweep, sweep_configs


def build_parser(prog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog, description="Train, or resume.", epilog="Example: %(prog)s recipe=countdown algorithm=grpo"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; see docs/configuration.md")
    parser.add_argument("--conf", metavar="FILE", help="a YAML file of settings, over which the overrides win")
    parser.add_argument("--dry-run", action="store_true", help="check and print the resolved config; load no model")
    parser.add_argument("--cfg", choices=["job"], help="Hydra's spelling of --dry-run")
    parser.add_argument("-m", "--multirun", action="store_true", help="a run for each combination of key=a,b values")
    return parser


def main(argv: list[str] | None = None, prog: str | None = None) -> int:
    collect_seldom()
    args = build_parser(prog).parse_intermixed_args(argv)
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    configs: dict[tuple[str, ...], Config] = (
        sweep_configs(args.overrides, args.conf) if args.multirun else {(): load_config(args.overrides, args.conf)}
    )
    if args.dry_run or args.cfg:
        from agent_r1.trainer.preflight import check_config, check_files

        for config in configs.values():
            check_config(config, lambda message: print(f"Warning: {message}", file=sys.stderr))
            check_files(config)
            print(f"# Run folder: {run_directory(config)}\n{'' if args.multirun else to_yaml(config)}", end="")
    elif args.multirun:
        run_sweep(configs, train)
    else:
        train(configs[()])


if __name__ == "__main__":
    sys.exit(main())
