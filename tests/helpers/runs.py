"""Tiny runs on a user's own files, started as a user starts them."""

import json

from agent_r1.cli import main
from tests.helpers.support import expand, read_metrics, read_rollouts, write_jsonl

REWARD = "def compute_score(data_source, solution_str, ground_truth, extra_info, **more):\n    return {}\n"
VARYING = "len(solution_str) % 2"


def questions(count, name="q"):
    return [{"prompt": f"{name}{number}.", "answer": "1"} for number in range(count)]


class Project:
    """A folder with tasks.jsonl and reward.py, whose run goes to run/."""

    def __init__(self, folder, model, capsys):
        self.folder, self.run, self._capsys = folder, folder / "run", capsys
        self.write("tasks.jsonl", questions(30))
        self.reward(VARYING)
        self.settings = [
            *(f"model.path={model}", "data.train_files=tasks.jsonl", "custom_reward_function.path=reward.py"),
            *("data.train_batch_size=4", "data.max_response_length=3", "rollout.n=2", "actor.optim.lr=1e-2"),
            *("trainer.total_training_steps=1", "trainer.default_local_dir=run"),
        ]

    def write(self, name, rows):
        return write_jsonl(self.folder / name, rows)

    def reward(self, expression, header=""):
        (self.folder / "reward.py").write_text(header + REWARD.format(expression))

    def command(self, *arguments, status=0):
        """All that it printed."""
        found = main(list(map(str, arguments)))
        said = "".join(self._capsys.readouterr())
        assert found == status, said
        return said

    def train(self, *more, status=0):
        return self.command("train", *expand([*self.settings, *more]), status=status)

    def evaluate(self, *arguments):
        """The report, the prompts that were played, and what was printed."""
        output = self.folder / f"eval{len(list(self.folder.glob('eval*')))}"
        said = self.command("eval", *arguments, "--output", output)
        return json.loads((output / "report.json").read_text()), asked(output, "val_000000"), said

    def checkpoints(self, run="run"):
        return sorted(int(path.name[5:]) for path in (self.folder / run).glob("checkpoints/step_*"))

    def metrics(self):
        return read_metrics(self.run)

    def snapshot(self, name="run"):
        files = (file for file in (self.folder / name).rglob("*") if file.is_file())
        return {file: file.read_bytes() for file in files if file.name not in ("status.json", ".lock")}


def asked(run, name):
    """The last user message of each first step."""
    prompts = (row["prompt_text"] for row in read_rollouts(run, name) if row["step_index"] == 0)
    return {prompt.rpartition("user\n")[2].partition("<|im_end|>")[0] for prompt in prompts}


def trained(run):
    return {question for file in run.glob("rollouts/train_*") for question in asked(run, file.stem)}
