"""`agent-r1 serve`: serve a trained policy through OpenAI's and Anthropic's APIs."""

import argparse
import asyncio
from contextlib import ExitStack, suppress
from pathlib import Path

from agent_r1.config.load import as_override, read_overrides, resolve_config
from agent_r1.episodes.serving import PolicyServer
from agent_r1.errors import reporting_errors
from agent_r1.runs.folder import run_of
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.weights import ADAPTER, POLICY
from agent_r1.trainer.evaluation import load_policy, with_trained_policy

DEFAULT_PORT = 8742
LENGTHS = {"data.max_prompt_length": 4096, "data.max_response_length": 1024}
"""For a model that comes without a run's settings."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 serve", description="Serve a trained policy on this machine.")
    parser.add_argument("run", type=Path, help="a run folder, one of its checkpoints, an export, or any model")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for train")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s; 0 takes a free one")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    return reporting_errors(lambda: _run(args.run.expanduser(), args.overrides, args.port))


def _run(source: Path, overrides: list[str], port: int) -> None:
    run = run_of(source)
    overrides = [as_override(POLICY, str(source)), *overrides]
    config = resolve_config(overrides, run.path / "config.yaml" if run else None, defaults={} if run else LENGTHS)
    config = with_trained_policy(config, keeps_adapter=ADAPTER in read_overrides(overrides), is_run=bool(run))
    terminal = Terminal()

    async def serve(server: PolicyServer) -> None:
        async with server.serving(port):
            terminal.say(f"Serving at {server.url}/v1 (for Anthropic's SDK, {server.url}). Ctrl-C stops it.", "bold")
            await asyncio.Event().wait()

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        asyncio.run(
            serve(PolicyServer((run.path if run else source).name, config, *load_policy(config, terminal, stack)))
        )
