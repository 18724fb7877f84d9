"""What is going wrong in a run, told from its metrics alone, so that the terminal and the viewer agree."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

Metrics = Mapping[str, float]
ACTOR = "actor_rollout_ref.actor"

CHOSEN_TASKS = "rollout/repeated_tasks"
"""The metric of a run that chooses its tasks, whose training accuracy then depends on that choice."""
FLAT_SHARE, FEWEST_FLAT, MOST_FLAT = 0.75, 90, 600
"""The share of a run that must be flat, and its bounds in iterations. Healthy runs pause, and slow down as they go."""
NO_SIGNAL_SHARE = 0.9
MOST = 0.5
MANY_UNFINISHED = 0.25
UNFINISHED_ADVICE = (
    "They hold neither an answer nor a call. Raise data.max_response_length or, where the template takes it, set "
    "data.apply_chat_template_kwargs.enable_thinking=false."
)
LARGE_LOGPROB_GAP = 0.05
LARGE_CLIPPED_SHARE = 0.25
SOLVED_ACCURACY = 0.9
WINDOW = 5
"""The iterations to average over. A healthy batch lacks signal now and then, and entropy can triple between two."""
COLLAPSED_SHARE = 0.1
COLLAPSED_NATS = 0.01
RUNAWAY_FACTOR = 2.5
RUNAWAY_NATS = 0.15


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str
    advice: str


class Diagnosis:
    """Finds training problems in a stream of metrics. It keeps only the latest iterations and two entropies."""

    def __init__(self, history: Iterable[Metrics] = ()) -> None:
        self._latest: deque[Metrics] = deque(maxlen=2 * WINDOW)
        self._rewards: deque[float] = deque(maxlen=MOST_FLAT)
        self._count = 0
        self._first_entropy = self._lowest_entropy = math.inf
        self.extend(history)

    def extend(self, lines: Iterable[Metrics]) -> None:
        """Add lines of metrics.jsonl."""
        for line in lines:
            if "reward/mean" not in line:
                continue
            self._latest.append(line)
            self._rewards.append(line["reward/mean"])
            self._count += 1
            if self._count >= 2 * WINDOW and self._count % WINDOW == 0:
                earlier = _entropy(list(self._latest)[:WINDOW])
                self._first_entropy = earlier if self._count == 2 * WINDOW else self._first_entropy
                self._lowest_entropy = min(self._lowest_entropy, earlier)

    def findings(self) -> list[Finding]:
        """The problems that hold at the latest iteration."""
        if not (latest := list(self._latest)):
            return []
        found = [check(latest) for check in _CHECKS]
        if self._count >= 2 * WINDOW:
            start, lowest = self._first_entropy, self._lowest_entropy
            found[1:1] = _entropy_collapsed(latest, start), _entropy_ran_away(latest, start, lowest)
        judged = list(self._rewards)[-max(FEWEST_FLAT, int(FLAT_SHARE * self._count)) :]
        return list(filter(None, [*found, _flat(judged, latest)]))


def diagnose(history: Iterable[Metrics]) -> list[Finding]:
    return Diagnosis(history).findings()


def _no_signal(iterations: Sequence[Metrics]) -> Finding | None:
    latest = iterations[-1]
    share = fmean(line.get("rollout/no_signal_groups", 0) for line in iterations[-WINDOW:])
    if share < NO_SIGNAL_SHARE:
        return None
    advice = "Check the reward with `agent-r1 check` or `debug`, or explore more: raise "
    advice += f"actor_rollout_ref.rollout.n, actor_rollout_ref.rollout.temperature or {ACTOR}.entropy_coeff."
    if latest.get("reward/acc", 0) >= SOLVED_ACCURACY:
        advice = "Nearly all count as correct. If they are, give the model harder tasks, in data.train_files."
    return Finding(
        "no_signal", f"{share:.0%} of the groups carry no signal: their rollouts all got the same reward.", advice
    )


def _entropy_collapsed(iterations: Sequence[Metrics], start: float) -> Finding | None:
    now = _entropy(iterations[-WINDOW:])
    solved = fmean(line.get("reward/acc", 0) for line in iterations[-WINDOW:]) >= SOLVED_ACCURACY
    if now >= max(COLLAPSED_SHARE * start, min(COLLAPSED_NATS, start / 2)):
        return None
    return Finding(
        "entropy_collapsed",
        f"Entropy has collapsed, from {start:.2g} to {now:.2g} nats per token: the model has stopped exploring.",
        ("That is harmless if the tasks are as solved as the accuracy says. " if solved else "")
        + f"Set {ACTOR}.entropy_target={start / 2:.2g} with an entropy_coeff above 0, or lower {ACTOR}.optim.lr.",
    )


def _entropy_ran_away(iterations: Sequence[Metrics], start: float, lowest: float) -> Finding | None:
    # Coming back from a collapse to where the run began is a cure.
    usual = max(lowest, start / 2)
    now = _entropy(iterations[-WINDOW:])
    if now <= max(RUNAWAY_FACTOR * usual, usual + RUNAWAY_NATS):
        return None
    return Finding(
        "entropy_ran_away",
        f"Entropy has run away, from {lowest:.2g} to {now:.2g} nats per token: replies are turning random.",
        f"Set {ACTOR}.entropy_target={usual:.2g} with an entropy_coeff above 0, or lower {ACTOR}.optim.lr.",
    )


def _entropy(iterations: Sequence[Metrics]) -> float:
    return fmean(line.get("actor/entropy", 0) for line in iterations)


def _flat(rewards: Sequence[float], iterations: Sequence[Metrics]) -> Finding | None:
    """No rise of even one standard error, from the first third of the rewards to the last third."""
    is_solved = fmean(line.get("reward/acc", 0) for line in iterations) >= SOLVED_ACCURACY
    if len(rewards) < FEWEST_FLAT or is_solved or CHOSEN_TASKS in iterations[-1] or "teacher/kl" in iterations[-1]:
        return None
    third = len(rewards) // 3
    early, late = rewards[:third], rewards[-third:]
    if not all(map(math.isfinite, rewards)) or fmean(late) - fmean(early) > math.sqrt(
        (variance(early) + variance(late)) / third
    ):
        return None
    return Finding(
        "flat",
        f"The reward has not risen beyond its noise in {len(rewards)} iterations: "
        f"from {fmean(early):.3g} to {fmean(late):.3g}.",
        f"If validation is flat too, stop the run, or change {ACTOR}.optim.lr, rollout.n or the tasks.",
    )


def _outgrown(iterations: Sequence[Metrics]) -> Finding | None:
    if (share := iterations[-1].get("termination/prompt_too_long", 0)) <= MOST:
        return None
    advice = "Raise data.max_prompt_length, or show the model less of its history."
    return Finding("outgrown", f"{share:.0%} of the episodes end because their history outgrows the context.", advice)


def _clipped(iterations: Sequence[Metrics]) -> Finding | None:
    shares = [line["actor/pg_clipfrac"] for line in iterations[-WINDOW:] if "actor/pg_clipfrac" in line]
    if not shares or fmean(shares) <= LARGE_CLIPPED_SHARE:
        return None
    return Finding(
        "clipped",
        f"The clip range cuts {fmean(shares):.0%} of the tokens out of the gradient.",
        f"Widen {ACTOR}.clip_ratio_low and clip_ratio_high (0.2 is usual for token ratios), take fewer updates "
        f"with a larger {ACTOR}.ppo_mini_batch_size, or lower {ACTOR}.optim.lr.",
    )


def _cut_off(iterations: Sequence[Metrics]) -> Finding | None:
    latest = iterations[-1]
    share = max(latest.get("response_length/clip_ratio", 0), latest.get("termination/response_too_long", 0))
    if share <= MOST:
        return None
    what = "replies are" if share == latest.get("response_length/clip_ratio") else "episodes end in a reply that is"
    return Finding("cut_off", f"{share:.0%} of the {what} cut off.", "Raise data.max_response_length.")


def _ended_in_reasoning(iterations: Sequence[Metrics]) -> Finding | None:
    if (share := iterations[-1].get("response_length/ended_in_reasoning", 0)) <= MANY_UNFINISHED:
        return None
    return Finding("ended_in_reasoning", f"{share:.0%} of the replies end inside their reasoning.", UNFINISHED_ADVICE)


def _malformed_calls(iterations: Sequence[Metrics]) -> Finding | None:
    malformed, calls = (iterations[-1].get(f"episode/{name}", 0) for name in ("malformed_tool_calls", "tool_calls"))
    if not calls or malformed <= MOST * calls:
        return None
    return Finding(
        "malformed_calls",
        f"{min(1, malformed / calls):.0%} of the tool calls are malformed.",
        "Read some episodes. Show a call in the prompt, lower actor_rollout_ref.rollout.temperature, or "
        "set actor_rollout_ref.model.path to a model that was trained to call tools.",
    )


def _logprob_gap(iterations: Sequence[Metrics]) -> Finding | None:
    if (
        gap := iterations[-1].get("rollout/logprob_gap", 0)
    ) <= LARGE_LOGPROB_GAP or "actor/rollout_is_weight" in iterations[-1]:
        return None
    return Finding(
        "logprob_gap",
        f"The sampler and the trainer disagree by {gap:.2g} nats per token.",
        "Leave top_p and top_k off, and correct for the rest with algorithm.rollout_correction.rollout_is=token.",
    )


def _unused_calls(iterations: Sequence[Metrics]) -> Finding | None:
    if not iterations[-1].get("episode/unused_calls"):
        return None
    return Finding(
        "unused_calls", "The flow made model calls that it did not return as steps.", "Return them to train them."
    )


_CHECKS: tuple[Callable[[Sequence[Metrics]], Finding | None], ...] = (
    _no_signal,
    _clipped,
    _outgrown,
    _cut_off,
    _ended_in_reasoning,
    _malformed_calls,
    _logprob_gap,
    _unused_calls,
)
