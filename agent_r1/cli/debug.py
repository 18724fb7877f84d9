"""`agent-r1 debug`: run a few episodes without training, and print each step."""

import argparse
from itertools import groupby, islice
from pathlib import Path

from agent_r1.cli.common import positive
from agent_r1.config.load import AGENT, load_config, read_overrides
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.errors import RunError, reporting_errors
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.transcript import transcript
from agent_r1.trainer.evaluation import loaded_policy

# One at a time, in this process and without a deadline, so that a breakpoint holds up nothing else.
UNHURRIED = ["actor_rollout_ref.rollout.n=1", f"{AGENT}={{max_concurrency:1,episode_timeout:null,isolation:thread}}"]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-r1 debug", description="Run a few episodes in this process, without training, and print each step."
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for train")
    parser.add_argument("--conf", type=Path, metavar="FILE", help="as for train")
    parser.add_argument("--episodes", type=positive, default=2, help="one for each of the first training tasks")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    terminal = Terminal()
    typed = read_overrides(args.overrides)
    if unused := [key for key, value in read_overrides(UNHURRIED).items() if typed.get(key, value) != value]:
        terminal.say(f"This command runs one episode at a time in its own process, so it ignores {', '.join(unused)}.")
    config = load_config([*args.overrides, *UNHURRIED], conf=args.conf)
    scorers = check_agent(config)
    by_name = groupby(load_tasks(config, terminal.say)[0], lambda task: task.source)
    tasks = [task for _, own in by_name for task in islice(own, args.episodes)]
    failures = 0
    with loaded_policy(config, tasks, terminal, scorers=scorers) as model:
        assert model.chat is not None
        for task in tasks:
            (episode,) = model.roll_out([task], False)
            terminal.show(transcript(episode, model.chat))
            failures += bool(episode.error)
    if failures:
        raise RunError(f"{failures} of {len(tasks)} episodes failed. Their tracebacks are above.")
