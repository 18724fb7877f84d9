"""The manifest: what a run was made from, and how another command differs from that."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from agent_r1 import files
from agent_r1.config.effects import effect_of, effective_settings, full_path, with_defaults
from agent_r1.config.fields import Effect
from agent_r1.config.load import DTYPE
from agent_r1.config.schema import Config
from agent_r1.config.secrets import MASK, is_hashed
from agent_r1.data.task_split import TRAINING_TASKS, VALIDATION_TASKS, Split
from agent_r1.errors import RunError
from agent_r1.runs.weights import ADAPTER, CRITIC, POLICY, TEACHER

MANIFEST_FILE = "manifest.json"
FORMAT_VERSION = 1
TOOL_FORMAT = "actor_rollout_ref.model.tool_format"
FIXED = (
    *("backend", "recipe.name", "recipe.mode", "algorithm.adv_estimator", POLICY, ADAPTER, CRITIC),
    "actor_rollout_ref.actor.policy_loss.loss_mode",
    *(
        f"actor_rollout_ref.model.{key}"
        for key in ("lora_rank", "lora_alpha", "target_modules", "train_only", "quantization")
    ),
)
"""The settings that a resume cannot change: the checkpoint would mean something else, or not load."""
MOST_NAMED = 5


@dataclass
class Manifest:
    settings: dict[str, Any]
    """The settings that change what is learned or measured."""
    ranks: int = 1
    tasks: dict[str, str] = field(default_factory=dict)
    code: dict[str, list[str]] | None = None
    """The code's fingerprints, by file or object. A stateful object also has those that the run left it with."""
    weights: dict[str, str] = field(default_factory=dict)
    copies: dict[str, str] = field(default_factory=dict)
    """The path of the run's own copy of each model that came from another run, by setting."""
    inherits_tool_format: bool = False
    held_out: list[str] = field(default_factory=list)
    held_out_by_position: int | None = None
    validates_on_recipe: bool = False
    measured_since: int = 0
    """The first step whose figures can be compared with the latest. Earlier ones were measured differently."""
    kept: list[int] = field(default_factory=list)
    """The steps of the checkpoints that are never pruned."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The changes that the run has been resumed with, each with its step."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, config: Config, split: Split, code: Mapping[str, str], weights: Mapping[str, str]) -> "Manifest":
        return cls(
            effective_settings(config),
            ranks_of(config),
            split.digests,
            {name: [fingerprint] for name, fingerprint in code.items()},
            dict(weights),
            inherits_tool_format=config.actor_rollout_ref.model._inherits_tool_format,
            held_out=sorted(split.held_out),
            validates_on_recipe=split.validates_on_recipe,
        )

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        if not (file := folder / MANIFEST_FILE).is_file():
            return None
        try:
            content = json.loads(file.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise RunError(f"{file} was written by a newer agent_r1. Upgrade to open it.")
            return cls(**content)
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{file} is damaged. Restore it from a copy.") from error

    def write(self, folder: Path) -> None:
        files.write_text(folder / MANIFEST_FILE, json.dumps(asdict(self), indent=1))

    def is_unmeasured_at(self, step: int) -> bool:
        """Whether the figures of this step are from before a change that the run has accepted."""
        return bool(self.history) and self.measured_since > step

    def other_settings(self, config: Config, ours: Mapping[str, Any] | None = None) -> dict[str, tuple[Any, Any]]:
        """Each setting that differs, as (stored, current). `ours` is the config's effective settings, if known."""
        model, before, now = (
            config.actor_rollout_ref.model,
            with_defaults(self.settings),
            ours or effective_settings(config),
        )
        keys = before.keys() | now.keys()
        keys -= {DTYPE} if model._dtype_is_auto else set()
        keys -= {TOOL_FORMAT} if self.inherits_tool_format and "tool_format" not in model.model_fields_set else set()
        return {
            key: (before.get(key), now.get(key)) for key in sorted(keys) if not _same(before.get(key), now.get(key))
        }

    def misfit(self, config: Config) -> str | None:
        """Why this config cannot use the run's checkpoints, or None. A model whose weights are known may have moved."""
        for key, (before, now) in self.other_settings(config).items():
            if key in FIXED and not (key in self.weights and key not in self.copies and now):
                return f"{key}={before}, not {now}"
        if ranks_of(config) != self.ranks:
            return f"trainer.nnodes * trainer.n_gpus_per_node={self.ranks}, not {ranks_of(config)}"
        return None

    def changes(self, now: "Manifest", config: Config) -> "Changes":
        settings = self.other_settings(config, now.settings)
        weights = [key for key in self.weights if now.weights.get(key, self.weights[key]) != self.weights[key]]
        # Such a path only says where its weights are.
        settings = {key: pair for key, pair in settings.items() if key in weights or key not in self.weights}
        tasks = [name for name, before in self.tasks.items() if now.tasks[name] != before]
        return Changes(
            settings, self.other_code(now.code or {}), weights, TRAINING_TASKS in tasks, VALIDATION_TASKS in tasks
        )

    def other_code(self, now: Mapping[str, list[str]], removed_too: bool = True) -> list[str]:
        """The files and objects whose code was edited, added or removed. A file that has only moved is the same."""
        if self.code is None:
            return []
        before, after = ({each for own in code.values() for each in own} for code in (self.code, now))
        changed = [name for name, own in now.items() if before.isdisjoint(own)]
        return changed or [name for name, own in self.code.items() if removed_too and after.isdisjoint(own)]

    def continued_by(self, now: "Manifest", changes: "Changes", step: int) -> "Manifest":
        code = now.code or {}
        if self.code and not changes.code:
            code = {name: list(dict.fromkeys([*self.code.get(name, ()), *own])) for name, own in code.items()}
        return replace(
            now,
            code=code,
            weights=self.weights | now.weights,
            inherits_tool_format=self.inherits_tool_format,
            # Those of earlier files stay, so that a row which comes back is still held out.
            held_out=sorted({*self.held_out, *now.held_out}),
            measured_since=step + 1 if changes.measures_otherwise or self.code is None else self.measured_since,
            kept=self.kept,
            history=self.history + ([{"step": step, "changes": changes.described()}] if changes else []),
        )


@dataclass(frozen=True)
class Changes:
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    code: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    training_tasks: bool = False
    validation_tasks: bool = False

    def __bool__(self) -> bool:
        return bool(self.described())

    def __str__(self) -> str:
        return "; ".join(self.described())

    @property
    def needs_consent(self) -> bool:
        """Whether the code, weights or training tasks changed, which unlike settings do not show in the command."""
        return bool(self.code or self.weights or self.training_tasks)

    @property
    def may_change_rewards(self) -> bool:
        return bool(self.code) or any(effect_of(key) is Effect.BOTH for key in self.settings)

    @property
    def measures_otherwise(self) -> bool:
        of_validation = self.validation_tasks or any(effect_of(key) is Effect.VALIDATION for key in self.settings)
        return self.may_change_rewards or of_validation or TEACHER in self.weights

    def described(self) -> list[str]:
        more = [f"{len(self.code) - MOST_NAMED} more files"] if len(self.code) > MOST_NAMED else []
        return [
            *([f"the {TRAINING_TASKS}"] if self.training_tasks else []),
            *([f"the {VALIDATION_TASKS}"] if self.validation_tasks else []),
            *self.code[:MOST_NAMED],
            *more,
            *(f"the weights of {key}" for key in self.weights),
            *(f"{key}={shown(now)} (was {shown(before)})" for key, (before, now) in self.settings.items()),
        ]


def measured_since(folder: Path) -> int:
    """The first step whose figures can be compared with the latest."""
    return manifest.measured_since if (manifest := Manifest.read(folder)) else 0


def ranks_of(config: Config) -> int:
    return config.trainer.ranks if config.backend_spec.shards_checkpoints else 1


def shown(value: Any) -> Any:
    return MASK if is_hashed(value) else value


def _same(before: Any, now: Any) -> bool:
    if before == now:
        return True
    if isinstance(before, str) and isinstance(now, str) and before.startswith("/") and "\0" not in now:
        return before == full_path(now)  # What it named is gone.
    # A folder of format version 1 does not say what its secrets were.
    return MASK in str(before) and not is_hashed(before) and now is not None
