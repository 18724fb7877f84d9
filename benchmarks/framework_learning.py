"""An agent of the OpenAI Agents SDK learns word problems: a warm start that guesses each sign, then GRPO.

Run it from the checkout, with .venv-frameworks/bin/python. The same command resumes.
"""

import argparse
import resource
from pathlib import Path
from typing import Any

from agent_r1 import load_config, train
from agent_r1.runs.folder import RunFolder
from benchmarks.common import peak_gb, print_table

STORIES = "examples/frameworks/stories"
SHARED = {"profile": "cpu", "data.val_max_samples": 100, "model.custom_chat_template": "compact"}
WARM_START = {
    "algorithm": "sft",
    "data.demonstrator": f"{STORIES}.py:demonstrator",
    "custom_reward_function.name": "any_number",
    "actor.optim.lr": 3e-4,
    "trainer": {"total_training_steps": 12, "val_before_train": False, "test_freq": -1},
}


def stage(settings: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    config = load_config(SHARED | settings | {"trainer.default_local_dir": folder}, f"{STORIES}.yaml")
    return RunFolder(train(config)).metrics()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/framework_learning"))
    output = parser.parse_args().output.resolve()
    untrained = stage({"trainer.val_only": True, "model.custom_chat_template": None}, output / "untrained")
    warm, learned = stage(WARM_START, output / "warm"), stage({"model.path": output / "warm"}, output / "grpo")
    rows = [("untrained", untrained[0], []), ("warm start", learned[0], warm), ("then GRPO", learned[-1], learned)]
    print_table(
        ["", "Accuracy on 100 stories", "Minutes of training"],
        [
            [
                name,
                f"{line['val-core/default/acc/mean@1']:.0%}",
                f"{sum(each.get('timing_s/step', 0) for each in lines) / 60:.1f}",
            ]
            for name, line, lines in rows
        ],
    )
    print(f"Peak memory: {peak_gb(resource.getrusage(resource.RUSAGE_SELF)):.1f} GB")


if __name__ == "__main__":
    main()
