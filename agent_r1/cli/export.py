"""`agent-r1 export`: write a checkpoint as a plain transformers model."""

import argparse
from pathlib import Path

from agent_r1.config.schema import Config
from agent_r1.errors import RunError, reporting_errors
from agent_r1.files import atomic
from agent_r1.runs.folder import policy_folder, run_of
from agent_r1.services.hubs import HUBS, push


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 export", description="Write a plain transformers model folder.")
    parser.add_argument(
        "source", type=Path, help="a run folder (for its newest checkpoint), a checkpoint, or an export to push"
    )
    parser.add_argument("output", type=Path, nargs="?", help="a folder that does not exist yet")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="of the weights (default: float32, as trained)"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload the export to this repository, which is private")
    parser.add_argument("--hub", choices=HUBS, default=HUBS[0], help="where to push (default: %(default)s)")
    parser.add_argument("--public", action="store_true", help="push to a repository that anyone can read")
    return parser


def main(argv: list[str]) -> int:
    args = (parser := build_parser()).parse_args(argv)
    if not (args.output or (args.push and (args.source / "config.json").is_file() and not run_of(args.source))):
        parser.error("give the output folder, or an export with --push")
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    if args.output:
        _export(policy_folder(args.source), args.output, args.dtype, args.trust_remote_code)
    if args.push:
        push(args.output or args.source, args.push, args.hub, args.public)
        print(f"Pushed it to {args.push}.")


def _export(policy: Path, output: Path, dtype: str | None, trust_remote_code: bool) -> None:
    if output.exists():
        raise RunError(f"{output} already exists. Choose a new folder.")
    from transformers.utils.logging import disable_progress_bar

    from agent_r1.chat.loading import load_chat_format
    from agent_r1.runs.model_card import model_card
    from agent_r1.trainer.start import write_whole_model

    disable_progress_bar()
    run = run_of(policy)
    with atomic(output) as partial:
        gap = write_whole_model(policy, partial, dtype, trust_remote_code, print)
        # An older checkpoint has the model's own template, and not the one that gave its prompts.
        config = run.passed_on(Config()) if run else Config()
        config.actor_rollout_ref.model.trust_remote_code = trust_remote_code
        load_chat_format(str(partial), config).tokenizer.save_pretrained(partial)
        if run and (step := policy.resolve().parent.name.removeprefix("step_")).isdigit():
            (partial / "README.md").write_text(model_card(run, int(step)), encoding="utf-8")
    print(f"The export's log-probs differ from the checkpoint's by {gap:.2g} nats per token.")
    print(f"The model is in {output}")
