"""`agent-r1 view`: show runs in a browser."""

import argparse
from pathlib import Path

from agent_r1.errors import reporting_errors
from agent_r1.services.server import serve
from agent_r1.viewer.app import create_app

DEFAULT_PORT = 8741


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 view", description="Show runs in a browser, also as they train.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s; 0 takes a free one")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    return reporting_errors(lambda: serve(create_app(args.runs), port=args.port))
