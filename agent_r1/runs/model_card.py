"""An export's model card, from its run's manifest and results. It names no path of this machine."""

import re
from pathlib import Path

import yaml

from agent_r1.runs import table_formats
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.paired import verdicts
from agent_r1.runs.results import read_scores
from agent_r1.runs.weights import POLICY

SETTINGS = (
    *("recipe.name", "recipe.mode", "algorithm.name", "algorithm.adv_estimator", "data.train_batch_size"),
    *(f"actor_rollout_ref.rollout.{key}" for key in ("n", "temperature")),
    *(f"actor_rollout_ref.actor.{key}" for key in ("policy_loss.loss_mode", "optim.lr", "use_kl_loss")),
    *(f"actor_rollout_ref.model.{key}" for key in ("dtype", "lora_rank", "train_only")),
    *("data.max_prompt_length", "data.max_response_length", "trainer.seed"),
)
"""Only these are shown: any other may hold a path, an address or a secret."""


def model_card(run: RunFolder, step: int) -> str:
    manifest = run.manifest()
    settings = run.settings() | (manifest.settings if manifest else {})
    start = str(settings[POLICY])
    base = start if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", start) and not Path(start).exists() else None
    head = {"library_name": "transformers", "tags": ["agent_r1"]} | ({"base_model": base} if base else {})
    origin = f"`{base}`" if base else "a local model"
    warm = ", after a supervised warm start," if settings.get("trainer.warm_start") else ""
    lines = [f"---\n{yaml.safe_dump(head)}---", "# Model card"]
    lines.append(f"This model was trained from {origin}{warm} for {step} iterations with agent_r1.")
    lines += ["## Results", _results(run, step, manifest.measured_since if manifest else 0)]
    rows = [[key, str(settings[key])] for key in SETTINGS if settings.get(key) not in (None, [])]
    lines += ["## Training", table_formats.written("markdown", [["Setting", "Value"], *rows])]
    if manifest and manifest.history:
        lines.append(f"The run went on with changes at: {', '.join(str(each['step']) for each in manifest.history)}.")
    return "\n\n".join(lines) + "\n"


def _results(run: RunFolder, step: int, since: int) -> str:
    after, before = read_scores(run.path, step), {} if since else read_scores(run.path, 0)
    if not after:
        return "This checkpoint was not validated."
    rows = [["Validation tasks", "Before", "After", "Details"]]
    for source, sentence in verdicts(before, after).items():
        kind = "{:.1%}" if after[source].has_accuracy else "reward {:.3f}"
        figures = (kind.format(side[source].mean) if source in side else "" for side in (before, after))
        rows.append([source or "all", *figures, sentence])
    return table_formats.written("markdown", rows)
