"""A run's terminal output: its progress bar, metrics, sample replies and warnings."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from agent_r1.episodes.mistakes import advice, by_cause
from agent_r1.runs.diagnosis import CHOSEN_TASKS, Finding
from agent_r1.runs.report import NO_ACCURACY
from agent_r1.trajectory import Episode

SAMPLE_EVERY = 10
SILENCE_SECONDS = 15
"""The silence after which the current phase is printed, where the output is a log file with no progress bar."""
REPEAT_WARNING_AFTER = 20
EXCERPT_CHARACTERS = 200
HEADLINE = {
    "reward/mean": "reward {:.3f}",
    "reward/acc": "accuracy {:6.1%}",
    "actor/entropy": "entropy {:.3f}",
    "teacher/kl": "teacher KL {:.3f}",
}


def accuracies(metrics: Mapping[str, float]) -> dict[str, float]:
    """Validation accuracy by data source."""
    return {key[len("val-core/") :].rpartition("/acc/")[0]: metrics[key] for key in metrics if "val-core/" in key}


def rewards_without_accuracy(metrics: Mapping[str, float]) -> dict[str, float]:
    """The mean validation reward of each data source that has no accuracy."""
    found = {match[1]: metrics[key] for key in metrics if (match := re.fullmatch(r"val-aux/(.+)/reward/mean@\d+", key))}
    return {source: reward for source, reward in found.items() if source not in accuracies(metrics)}


class Terminal:
    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[phase]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("", phase="")
        self._warned_at: dict[str, int] = {}
        self._first_step = self._total_steps = 0
        self._started = self._last_said = time.monotonic()

    def say(self, message: str, style: str = "") -> None:
        self.show([(message, style)])

    def show(self, pieces: Iterable[tuple[str, str]]) -> None:
        # As Text, and without control characters: a model's reply must not be read as markup or escape codes.
        self._console.print(Text.assemble(*((_printable(text), style) for text, style in pieces)))
        self._last_said = time.monotonic()

    def warn(self, message: str) -> None:
        self.say(f"Warning: {message}", "yellow")

    @contextmanager
    def progress(self, step: int, total_steps: int) -> Iterator[None]:
        self._first_step, self._total_steps = step, total_steps
        self._progress.update(self._bar, description=f"step {step}/{total_steps}", completed=step, total=total_steps)
        with self._progress:
            yield

    def phase(self, text: str) -> None:
        self._progress.update(self._bar, phase=text)
        if not self._console.is_terminal and time.monotonic() - self._last_said > SILENCE_SECONDS:
            self.say(f"  {text}")

    def start_clock(self) -> None:
        self._started = time.monotonic()

    def iteration(self, step: int, metrics: Mapping[str, float], episodes: Sequence[Episode]) -> None:
        pace = (time.monotonic() - self._started) / (step - self._first_step)
        left = timedelta(seconds=round(pace * (self._total_steps - step)))
        position = f"step {step:>{len(str(self._total_steps))}}/{self._total_steps}"
        self._progress.update(self._bar, completed=step, description=f"{position}, {left} left")
        shown = HEADLINE if "reward/mean" in metrics else {"actor/loss": "loss {:.3f}"}
        figures = "  ".join(form.format(metrics[name]) for name, form in shown.items() if name in metrics)
        figures += "  on chosen tasks" if CHOSEN_TASKS in metrics else ""
        figures += f"  {errors:.0f} failed" if (errors := metrics.get("rollout/errors")) else ""
        self.say(f"{position}  {figures}  {metrics['timing_s/step']:.1f} s  {left} left")
        if step == self._first_step + 1 or step % SAMPLE_EVERY == 0:
            self._sample(next(episode for episode in episodes if not episode.error), "reward/mean" in metrics)

    def findings(self, step: int, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if step - self._warned_at.get(finding.name, -REPEAT_WARNING_AFTER) >= REPEAT_WARNING_AFTER:
                self._warned_at[finding.name] = step
                self.warn(f"{finding.problem} {finding.advice}")

    def _sample(self, episode: Episode, was_sampled: bool) -> None:
        replies = " | ".join(step.model_response for step in episode.policy_steps)
        question = _excerpt(episode.task.instruction or episode.task.id)
        reward = f"  (reward {episode.reward:.2g})" if was_sampled else ""
        self.say(f"    {question}  ->  {_excerpt(replies)}{reward}", "dim")

    def failures(self, episodes: Sequence[Episode]) -> None:
        for first, *others in by_cause(episodes)[:3]:
            count = f"{1 + len(others)} of {len(episodes)}"
            self.warn(f"{count} episodes failed (task {first.task.id}): {first.error}{advice(first)}")

    def validation(self, step: int, metrics: Mapping[str, float]) -> None:
        for source, accuracy in accuracies(metrics).items():
            self.say(f"validation at step {step}: accuracy {accuracy:.1%} on {source}{_failed(metrics)}", "bold cyan")
        for source, reward in rewards_without_accuracy(metrics).items():
            self.say(f"validation at step {step}: reward {reward:.3f} on {source}", "bold cyan")
        for name in metrics.keys() & {"val-aux/loss", "val-aux/teacher_kl"}:
            self.say(f"validation at step {step}: {name.removeprefix('val-aux/')} {metrics[name]:.3f}", "bold cyan")

    def summary(self, history: Sequence[Mapping[str, float]], verdicts: Mapping[str, str]) -> None:
        def verdict(source: str, words: str = "That is") -> str:
            return f" {words} {verdicts[source]}" if source in verdicts else ""

        before = accuracies(history[0]) if history[0]["step"] == 0 else {}
        for source, after in accuracies(history[-1]).items():
            start = f"{before[source]:.1%} before, " if source in before else ""
            self.say(
                f"Accuracy on {source}: {start}{after:.1%} after training{_failed(history[-1])}.{verdict(source)}",
                "bold green",
            )
        before = rewards_without_accuracy(history[0]) if history[0]["step"] == 0 else {}
        for source, after in (rewards := rewards_without_accuracy(history[-1])).items():
            start = f"{before[source]:.3f} before, " if source in before else ""
            over = verdict(source, "That is over")
            self.say(f"Mean reward on {source}: {start}{after:.3f} after training.{over}", "bold green")
        if rewards:
            self.say(NO_ACCURACY, "dim")


def _failed(metrics: Mapping[str, float]) -> str:
    errors = metrics.get("val-aux/errors")
    return f" ({errors:.0f} episodes failed, and count as not correct)" if errors else ""


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def _excerpt(text: str) -> str:
    text = " ".join(text.split())
    half = EXCERPT_CHARACTERS // 2
    return text if len(text) <= EXCERPT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
