"""agent-r1 export"""

import argparse
import shutil
from pathlib import Path

from agent_r1.backends.tinker.pointer import POINTER_FILE, how_to_download, read_pointer
from agent_r1.cli.common import reporting_errors
from agent_r1.errors import RunError
from agent_r1.files import atomic
from agent_r1.runs.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="agent-r1 export", description="Write a plain transformers model folder.")
    parser.add_argument("source", type=Path, help="a run folder (for its newest checkpoint), or a checkpoint")
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    args = parser.parse_args(argv)
    return reporting_errors(lambda: _export(policy_folder(args.source), args.output))


def policy_folder(source: Path) -> Path:
    run = RunFolder(source)
    checkpoint = run.checkpoint(steps[-1]) if (steps := run.checkpoint_steps()) else source
    for folder in (checkpoint / "huggingface", checkpoint):
        if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
            return folder
    if (checkpoint / POINTER_FILE).is_file():
        raise RunError(f"The adapter of {checkpoint} is only on Tinker. {how_to_download(read_pointer(checkpoint))}")
    raise RunError(f"{source} holds no checkpoint. Give a run folder, or one of its checkpoints/step_<n>.")


def _export(policy: Path, output: Path) -> None:
    if output.exists():
        raise RunError(f"{output} already exists. Choose a new folder.")
    with atomic(output) as partial:
        if (policy / "adapter_config.json").is_file():
            from agent_r1.engine.models import merge_adapter

            merge_adapter(policy, partial)
        else:
            shutil.copytree(policy, partial)
    print(f"The model is in {output}")
