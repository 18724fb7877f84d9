"""The train/validation split, which is decided by the tasks' identities before anything trains."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data import migrations
from agent_r1.data.demonstrations import is_demonstration
from agent_r1.data.digests import digest
from agent_r1.data.identity import DEMONSTRATION, STORED_KEY, Identities, task_key
from agent_r1.data.layouts import KEY_COLUMN
from agent_r1.data.sources import validates_on_recipe
from agent_r1.data.tasks import TaskList, read_tasks
from agent_r1.errors import DataError, Notify
from agent_r1.trajectory import Task

HELD_OUT_SHARE = 0.1
HELD_OUT_MOST = 500
TRAINING_TASKS, VALIDATION_TASKS = "training tasks", "validation tasks"
TRAINING_ACCURACY = "This is a training accuracy: the model is trained on the tasks that it is measured on."


@dataclass(frozen=True)
class History:
    """What a split must know of earlier training: the tasks that the weights have seen, and those held out."""

    seen: Collection[str] = ()
    """The keys of the tasks that the weights were trained on."""
    seen_prompts: str = ""
    """The first prompts that the weights were trained on, where they list no keys."""
    held_out: Collection[str] = ()
    held_out_by_position: int | None = None
    """The data.val_max_samples of a run that stored no keys."""
    is_same_run: bool = False
    """Whether this is that run itself, which then holds out what it did before, and nothing else."""
    validates_on_recipe: bool = False


@dataclass
class Split:
    train: list[Task] = field(default_factory=list)
    """The training tasks, one per row, so a task may occur several times."""
    val: list[Task] = field(default_factory=list)
    held_out: set[str] = field(default_factory=set)
    """The keys of the training rows that are held out for validation."""
    seen: set[str] = field(default_factory=set)
    """The keys of the tasks that the weights were trained on."""
    notes: list[str] = field(default_factory=list)
    """Caveats to show beside every validation figure."""
    validates_on_recipe: bool = False
    digests: dict[str, str] = field(default_factory=dict)
    """The digests of the rows that were read, for training and for validation."""
    identity: Callable[[Task], str] = task_key

    def describe(self) -> str:
        count = len(set(map(self.identity, self.train)))
        rows = f" in {len(self.train)} rows" if count < len(self.train) else ""
        return f"{count} training tasks{rows}, {len(self.val)} validation tasks"

    def of_training_tasks(self, cap: int) -> "Split":
        """A copy whose `val` is a sample of up to `cap` distinct training tasks."""
        tasks = list({self.identity(task): task for task in reversed(self.train)}.values())[::-1]
        sample = fair_sample(tasks, cap, self.identity)
        return replace(self, val=sample, notes=[f"These are {len(sample)} of the {len(tasks)} training tasks."])


def load_tasks(config: Config, notify: Notify) -> tuple[list[Task], list[Task]]:
    """The training and validation tasks of a new run."""
    split = split_tasks(config, notify)
    return split.train, split.val


def load_validation_tasks(config: Config, notify: Notify) -> list[Task]:
    return split_tasks(config, notify, only_validation=True).val


def split_tasks(config: Config, notify: Notify, history: History | None = None, only_validation: bool = False) -> Split:
    """Read and split the tasks. With `only_validation`, training tasks are read only where validation needs them."""
    history = history or History()
    sources = [_Source.read(name, own, notify, history, only_validation) for name, own in by_source(config).items()]
    splitter = _Splitter(sources, history, notify)
    split = Split(seen=splitter.seen_keys, validates_on_recipe=all(each.val_is_the_recipes for each in sources))
    for source in sources:
        splitter.choose_validation(source, split, only_validation)
    validating = {splitter.of(task) for source in sources if not source.overfits for task in source.val}
    for source in sources:
        split.train += [] if only_validation else splitter.training(source, validating)
        split.val += splitter.sample(source, split)
    split.identity, split.notes = splitter.of, list(dict.fromkeys(split.notes))
    split.digests[TRAINING_TASKS] = digest([source.digests[0] for source in sources])
    split.digests[VALIDATION_TASKS] = digest(
        [[source.digests[1] for source in sources], sorted(map(task_key, split.val))]
    )
    return split


@dataclass
class _Source:
    config: Config
    train: list[Task]
    val: list[Task]
    digests: tuple[str, str]
    val_is_the_recipes: bool
    overfits: bool = False

    @classmethod
    def read(cls, name: str, config: Config, notify: Notify, history: History, only_validation: bool) -> "_Source":
        def tasks(split: str) -> TaskList:
            return read_tasks(split, config, notify, name)

        # An imitating run must know its training rows to know what it validates on.
        train = tasks("train") if config.imitates or not only_validation else None
        shows = bool(train and all(map(is_demonstration, train.tasks)))
        of_recipe = validates_on_recipe(config, shows or history.validates_on_recipe)
        val = tasks("recipe" if of_recipe else "val")
        train = train or (TaskList([], "") if val.tasks else tasks("train"))
        migrations.give_keys(train.tasks, val.tasks)
        return cls(config, train.tasks, val.tasks, (train.digest, val.digest), of_recipe)

    @property
    def validates(self) -> bool:
        trainer = self.config.trainer
        return trainer.val_only or trainer.val_before_train or trainer.test_freq > 0


class _Splitter:
    def __init__(self, sources: Sequence[_Source], history: History, notify: Notify) -> None:
        self._history, self._notify = history, notify
        self._agents = {
            task.source: source.config.actor_rollout_ref.rollout.agent
            for source in sources
            for task in [*source.train[:1], *source.val[:1]]
        }
        splits = [tasks for source in sources for tasks in (source.train, source.val)]
        self._identities = Identities(splits, self._is_only_its_prompt, history.seen)
        self.of = self._identities.of
        self.seen_keys = set(history.seen)
        self._seen, self._held = self._identities.of_keys(history.seen), self._identities.of_keys(history.held_out)
        self._old_seen, self._old_held = migrations.old_keys(history.seen), migrations.old_keys(history.held_out)

    def _is_only_its_prompt(self, task: Task) -> bool:
        """Whether the flow sees only the task's prompt. Never for a stored episode, whose flow is unknown."""
        return STORED_KEY not in task.metadata and self._agents[task.source].sends_only_the_prompt(
            task.get("agent_name")
        )

    def _was_seen(self, task: Task) -> bool:
        if self.of(task) in self._seen or migrations.is_among(task, self._old_seen):
            return True
        if found := migrations.was_asked(task, self._history.seen_prompts):
            self.seen_keys.add(task_key(task))
        return found

    def choose_validation(self, source: _Source, split: Split, only_validation: bool) -> None:
        trained = set(map(self.of, source.train))
        given = set(map(self.of, source.val))
        if not given:
            if source.validates or only_validation or self._held:
                self._hold_out(source, split)
        elif trained and trained <= given and source.val_is_the_recipes:
            self._notify(
                "All the training tasks are among the recipe's validation tasks, so those cannot all validate."
            )
            self._hold_out(source, split, source.val)
        elif trained == given:
            source.overfits = True
            split.notes.append(TRAINING_ACCURACY)
        else:
            unseen = [task for task in source.val if not self._was_seen(task)]
            if not unseen:
                split.notes.append(TRAINING_ACCURACY)
            elif len(unseen) < len(source.val):
                split.notes.append(
                    f"The model was trained on {len(given) - self._count(unseen)} of the {len(given)} validation "
                    "tasks, which are left out of validation."
                )
                source.val = unseen

    def _hold_out(self, source: _Source, split: Split, own_rows: list[Task] | None = None) -> None:
        """Hold out training tasks for validation, the same ones for every seed and order of rows.

        If `own_rows` is given, the held-out tasks are rolled out from those rows.
        """
        tasks = {self.of(task): task for task in reversed(source.train)}
        if len(tasks) < 2:
            raise DataError(
                "There are too few different tasks to hold some out for validation. Set data.val_files or, if rows "
                f"with one prompt are different tasks, tell them apart in a column {KEY_COLUMN}."
            )
        cap = source.config.data.val_max_samples
        count = min(cap if cap > 0 else HELD_OUT_MOST, max(1, int(len(tasks) * HELD_OUT_SHARE)))
        earlier = self._held_earlier(source.train)
        held = {name for name in earlier if not self._was_seen(tasks[name])}
        if not (held and self._history.is_same_run):
            held = set()
            for name in (*sorted(earlier), *sorted(tasks.keys() - earlier, key=_shuffled)):
                if len(held) == count:
                    break
                held |= set() if self._was_seen(tasks[name]) else {name}
        if not held or len(held) == len(tasks):
            raise DataError(
                "The model was trained on every task that could be held out, so none can validate. Give other tasks "
                "in data.val_files or, for a training accuracy, the same ones."
            )
        rows = [task for task in source.train if self.of(task) in held]
        split.held_out.update(map(task_key, rows))
        source.val = [task for task in own_rows if self.of(task) in held] if own_rows else rows
        self._notify(f"{len(held)} of the {len(tasks)} training tasks are held out for validation.")

    def _held_earlier(self, tasks: list[Task]) -> set[str]:
        if (cap := self._history.held_out_by_position) is not None:
            return set(map(self.of, migrations.held_out_by_position(tasks, cap)))
        if not self._held:
            return set()
        return {
            self.of(task) for task in tasks if self.of(task) in self._held or migrations.is_among(task, self._old_held)
        }

    def training(self, source: _Source, validating: set[str]) -> list[Task]:
        kept = [task for task in source.train if self.of(task) not in validating]
        own = {id(task) for task in source.val}
        shared = [task for task in source.train if self.of(task) in validating and id(task) not in own]
        if not kept:
            raise DataError(
                f"Every training task is a validation task too, such as {shared[0].id}. Give other tasks to train on "
                "or, for a training accuracy, exactly the same ones for both."
            )
        if shared:
            self._notify(
                f"{self._count(shared)} training tasks are validation tasks too, such as {shared[0].id}. "
                "They are left out of training."
            )
        return kept

    def sample(self, source: _Source, split: Split) -> list[Task]:
        tasks = self._without_repeats(source.val)
        sample = fair_sample(tasks, source.config.data.val_max_samples, self.of)
        if len(sample) < len(tasks):
            split.notes.append(f"Validation takes a fixed sample, {len(sample)} of {len(tasks)} tasks.")
        return sample

    def _without_repeats(self, rows: list[Task]) -> list[Task]:
        tasks: dict[object, Task] = {}
        for row in rows:
            is_open = row.ground_truth is None and not is_demonstration(row) and not self._is_only_its_prompt(row)
            # An environment may draw another task for each of several equal rows.
            name = row.id if is_open else (self.of(row), digest(row.ground_truth))
            if (first := tasks.setdefault(name, row)) is not row and is_demonstration(first) and is_demonstration(row):
                steps = [*first[DEMONSTRATION], *row[DEMONSTRATION]]
                tasks[name] = replace(first, metadata=first.metadata | {DEMONSTRATION: steps})
        if len(tasks) < len(rows) and not is_demonstration(rows[0]):
            self._notify(
                f"The {len(rows)} validation rows are {len(tasks)} different tasks. Each is rolled out "
                "actor_rollout_ref.rollout.val_kwargs.n times."
            )
        return list(tasks.values())

    def _count(self, tasks: Sequence[Task]) -> int:
        return len(set(map(self.of, tasks)))


def fair_sample(tasks: list[Task], cap: int, identity: Callable[[Task], str]) -> list[Task]:
    """A fixed sample of up to `cap` tasks, stratified by file and data source.

    Each stratum gets a task before any gets two. A larger sample holds every smaller one.
    """
    if not 0 < cap < len(tasks):
        return tasks
    strata = defaultdict(list)
    for key, place in sorted((_shuffled(identity(task)), place) for place, task in enumerate(tasks)):
        strata[tasks[place].id.rpartition(":")[0], tasks[place].data_source].append((key, place))
    ranked = sorted(
        (number and (number + 0.5) / len(members), *member)
        for members in strata.values()
        for number, member in enumerate(members)
    )
    return [tasks[place] for place in sorted(place for *_, place in ranked[:cap])]


def _shuffled(identity: str) -> str:
    """A sort key that shuffles identities in a fixed order, and keeps apart tasks that share a question."""
    return identity.rpartition("-")[2] + identity
