"""Seconds per GRPO iteration on pictures that are all new, ours against TRL's, with the language model trained."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from agent_r1.chat.vision import copy_processor
from benchmarks.common import ROOT, print_table, run_script
from benchmarks.speed import LR, ROLLOUTS, trl_python
from recipes.maze.env.game import draw, generate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this maze."
REPLY_TOKENS = 16


def with_one_tile(folder: Path) -> str:
    """The model, in a folder whose processor makes one tile of a picture, for both trainers."""
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download(MODEL, ignore_patterns=["onnx/*"]))
    folder.mkdir(parents=True, exist_ok=True)
    copy_processor(MODEL, folder, {"size": {"longest_edge": 512}})
    for file in source.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=3, help="in an iteration")
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/images"))
    args = parser.parse_args()
    folder = args.output.resolve()
    model, files = with_one_tile(folder / "model"), []
    for seed in range(args.pictures * args.iterations):
        (file := folder / f"{seed}.png").write_bytes(draw(generate(seed, 8, 8)))
        files.append(str(file))
    (tasks := folder / "tasks.json").write_text(json.dumps([{"question": QUESTION, "image": each} for each in files]))
    overrides = [
        "recipe=null",
        f"actor_rollout_ref={{model:{{path:'{model}'}},rollout:{{n:{ROLLOUTS}}}}}",
        f"actor_rollout_ref.actor={{use_kl_loss:false,optim:{{lr:{LR}}}}}",
        "custom_reward_function={path:benchmarks.speed,name:random_score}",
        f"data={{train_files:'{tasks}',shuffle:false,train_batch_size:{args.pictures}}}",
        f"data.max_response_length={REPLY_TOKENS}",
        f"trainer={{total_training_steps:{args.iterations},val_before_train:false,test_freq:-1,save_freq:-1}}",
    ]
    lines = run_script("countdown/run_grpo.sh", overrides, folder / "ours").metrics[1:]
    assert [line["images/encoded"] for line in lines] == [args.pictures] * args.iterations

    settings = {"model": model, "rollouts": ROLLOUTS, "rows_per_pass": ROLLOUTS, "tasks": args.pictures, "lr": LR}
    settings |= dict.fromkeys(("completion_tokens", "reply_tokens"), REPLY_TOKENS)
    settings |= {"turns": 1, "iterations": args.iterations, "arithmetic": "float32", "device": "cpu", "images": files}
    settings |= {"prompts": [[{"role": "user", "content": QUESTION}]] * len(files)}
    (folder / "settings.json").write_text(json.dumps(settings))
    command = [trl_python(), ROOT / "benchmarks/speed_trl.py", folder / "settings.json", folder / "trl.json"]
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"})
    theirs, ours = json.loads((folder / "trl.json").read_text())["seconds"], [line["timing_s/step"] for line in lines]
    times = [", ".join(f"{each:.1f} s" for each in own) for own in (theirs, ours)]
    row = [f"{args.pictures} x {ROLLOUTS}", *times, f"{median(theirs) / median(ours):.1f}x"]
    print_table(["Pictures x rollouts", "TRL", "Ours", "Speed-up"], [row])


if __name__ == "__main__":
    main()
