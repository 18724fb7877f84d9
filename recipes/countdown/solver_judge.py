"""A flow in which several solvers answer at once and a judge picks one answer. One model learns both roles."""

import asyncio
from statistics import fmean
from typing import Any

from agent_r1 import AgentConfig, Episode, EvalOutput, Signal, Step, Task, Trajectory, evaluator, rollout
from recipes.countdown import prompts
from recipes.countdown.puzzles import Puzzle
from recipes.countdown.reward_fn import SOLVED, compute_score, marked_answer

NO_ANSWER = "(no answer)"
LONGEST_CANDIDATE = 80


@rollout(register="solver_judge")
async def solver_judge(
    task: Task, config: AgentConfig, solvers: int = 2, judges: int = 1, calculator: bool = False
) -> Episode:
    """Have the solvers answer a puzzle, and the judge pick among their answers.

    `judges` is the number of the judge's attempts in training. Several are compared only on the same candidates.
    """
    if min(solvers, judges) < 1:
        raise ValueError("flow_args.solvers and flow_args.judges must be 1 or more.")
    puzzle = Puzzle.from_row(task.metadata)
    style = "short" if task.messages == prompts.whole_puzzle(puzzle, "short") else "reasoning"

    async def ask(client: Any, messages: Any, style: str) -> tuple[str, str]:
        response = await client.chat.completions.create(model=config.model, messages=messages)
        return response.id, _answer(response.choices[0].message.content, style)

    clients = [config.async_client("solver") for _ in range(solvers)]
    answers = await asyncio.gather(*(ask(client, task.messages, style) for client in clients))
    candidates = [answer or NO_ANSWER for _, answer in answers]
    if calculator:
        labels = list(map(prompts.calculator_line, candidates))
        question = prompts.copy_line(puzzle, labels)
    else:
        labels = [str(number) for number in range(1, solvers + 1)]
        question = prompts.choose_candidate(puzzle, candidates, style)
    clients = [config.async_client("judge") for _ in range(1 if config.is_validation else judges)]
    verdicts = await asyncio.gather(*(ask(client, question, "short" if calculator else style) for client in clients))
    named, group = dict(zip(labels, candidates, strict=True)), "\n".join(candidates) if judges > 1 else ""

    solved = [Trajectory(name="solver", steps=[Step(id=call_id, action=answer)]) for call_id, answer in answers]
    judged = [
        Trajectory(name="judge", group=group, steps=[Step(id=call_id, action=named.get(verdict, ""))])
        for call_id, verdict in verdicts
    ]
    return Episode(trajectories=[*solved, *judged], artifacts={"answer": judged[0].steps[0].action})


def _answer(reply: str, style: str) -> str:
    """A reply's answer, or "" if it has none. It is one line, so that a solver cannot forge the judge's list."""
    answer = " ".join((marked_answer(reply) or (reply if style == "short" else "")).split())
    return answer if len(answer) <= LONGEST_CANDIDATE else ""


@evaluator(register="solver_judge_countdown")
def solver_judge_countdown(task: Task, episode: Episode) -> EvalOutput:
    """1 for each trajectory whose answer solves the puzzle, else 0. The episode's reward is the first verdict's."""
    rewards: dict[str, list[float]] = {"solver": [], "judge": []}
    for trajectory in episode.trajectories:
        answer = trajectory.steps[-1].action
        trajectory.reward = float(compute_score(task.data_source, answer, task.ground_truth) == SOLVED)
        rewards[trajectory.name].append(trajectory.reward)
    judge = rewards["judge"][0]
    accuracies = {"solver_acc": fmean(rewards["solver"]), "judge_acc": judge, "best_solver_acc": max(rewards["solver"])}
    if sum(rewards["solver"]) == 1:
        accuracies["judge_acc_one_right"] = fmean(rewards["judge"])
    return EvalOutput(judge, judge == 1, [Signal(*each) for each in accuracies.items()])
