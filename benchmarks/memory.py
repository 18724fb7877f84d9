"""The peak memory of two Countdown iterations, beside the estimate that the run printed before it loaded its model."""

import argparse
import re
from pathlib import Path

from benchmarks.common import print_table, run_script

LORA = ["model.lora_rank=16", "model.enable_gradient_checkpointing=true"]
RUNS = {
    "135M": ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct"],
    "360M": ["model.path=HuggingFaceTB/SmolLM2-360M-Instruct"],
    "1.7B-lora": ["model.path=HuggingFaceTB/SmolLM2-1.7B-Instruct", *LORA, "model.dtype=bfloat16"],
    "1.7B-nf4": ["model.path=HuggingFaceTB/SmolLM2-1.7B-Instruct", *LORA, "model.quantization=nf4"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/memory"))
    args = parser.parse_intermixed_args()
    rows = []
    for name in args.runs:
        short = "trainer={total_training_steps:2,val_before_train:false,test_freq:-1}"
        run = run_script("countdown/run_grpo.sh", [short, *RUNS[name], *args.overrides], args.output.resolve() / name)
        (said,) = re.findall(r"Memory: about ([\d.]+) GB (\(.*\))", (args.output / f"{name}.log").read_text())
        ratio = float(said[0]) / run.peak_gb
        rows.append([name, f"{run.peak_gb:.2f}", f"{run.anonymous_gb:.2f}", " ".join(said), f"{ratio:.2f}"])
    print_table(["Run", "Peak GB", "Without mapped files", "Estimate", "Estimate / peak"], rows)


if __name__ == "__main__":
    main()
