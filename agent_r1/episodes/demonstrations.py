"""From a demonstration to an episode whose steps are those that the model would have taken."""

import re

from jinja2 import TemplateError

from agent_r1.chat.format import ChatFormat, Tools
from agent_r1.chat.reply import read_reply
from agent_r1.chat.turns import Turns
from agent_r1.config.schema import DataConfig
from agent_r1.content import marked, shows_images
from agent_r1.data.demonstrations import DEMONSTRATION, Sampled, TextDemonstration
from agent_r1.errors import DataError
from agent_r1.images import ImageError
from agent_r1.model_input import ModelInput
from agent_r1.trajectory import Episode, Message, Step, Task, Trajectory

RESULT = re.compile(r"<tool_response>\n(.*?)\n</tool_response>", re.DOTALL)


def shown_episode(task: Task, chat: ChatFormat, limits: DataConfig, flows_tools: Tools | None) -> Episode | None:
    """The demonstration as an episode, or None if it is too long and the config says to drop those."""
    turns = Turns()
    try:
        steps = [
            _said(each, chat, flows_tools, turns) if isinstance(each, TextDemonstration) else _sampled(each, chat, task)
            for each in task[DEMONSTRATION]
        ]
    except TemplateError as error:
        raise DataError(
            f"The model's chat template refuses the messages of {task.id}: {error}. Fix that row."
        ) from error
    except ImageError as error:
        raise DataError(f"The demonstration {task.id}: {error}") from error
    lengths = {
        "prompt": (max(len(step.prompt) for step in steps), chat.prompt_limit(limits.max_prompt_length)),
        "response": (max(len(step.response_ids) for step in steps), limits.max_response_length),
    }
    for part, (length, limit) in lengths.items():
        if length > limit and limits.filter_overlong_prompts:
            return None
        if length > limit:
            raise DataError(
                f"The demonstration {task.id} has a {part} of {length} tokens, over the limit of {limit}. "
                f"Raise data.max_{part}_length, or drop such rows with data.filter_overlong_prompts=true."
            )
    return Episode(id=f"{task.id}:0", task=task, trajectories=[Trajectory(steps=steps)], is_correct=True)


def _said(said: TextDemonstration, chat: ChatFormat, flows_tools: Tools | None, turns: Turns) -> Step:
    tools = said.tools or flows_tools
    messages, images = marked(said.messages)
    if shows_images([said.reply]):
        raise ImageError("a reply to imitate holds an image, which a model cannot write. Remove it.")
    messages = messages if chat.call_format.name == "Hermes" else _structured(messages)
    text = chat.render(messages, tools, images=images)
    continued, rest = turns.split(text)
    prompt, ids = chat.model_input(rest, images, continued.ids), chat.write_reply(messages, said.reply, tools)
    reply = chat.read(ids, prompt.array, tools)
    turns.add(text + reply, prompt.extended(chat.without_eos(ids)), continued)
    return Step(prompt_ids=prompt, response_ids=ids, logprobs=[0.0] * len(ids), model_response=reply)  # type: ignore[arg-type]


def _structured(messages: list[Message]) -> list[Message]:
    """The messages with Hermes-text calls and results as structured ones, for a model with another call format."""
    converted: list[Message] = []
    for message in messages:
        results = RESULT.findall(message["content"]) if message["role"] == "user" else []
        reply = read_reply(str(converted[-1]["content"])) if converted and results else None
        if reply is not None and reply.calls:
            reply.is_hermes = False
            converted[-1:] = reply.with_results(results)
        else:
            converted.append(message)
    return converted


def _sampled(step: Sampled, chat: ChatFormat, task: Task) -> Step:
    prompt_ids, ids = step.prompt_ids.tolist(), step.response_ids.tolist()
    is_known = max(prompt_ids + ids) < chat.vocab_size
    if not (is_known and chat.decode(prompt_ids[-200:], keep_special=True).endswith(step.prompt_end)):
        raise DataError(
            f"The episode {task.id} was sampled with another tokenizer. Serve that model, and run its tasks with "
            "`agent-r1 eval --base-url`, whose episodes any model can imitate."
        )
    reply = chat.read(ids, prompt_ids)
    return Step(
        prompt_ids=chat.joined(ModelInput.of([]), [prompt_ids], step.images),  # type: ignore[arg-type]
        response_ids=ids,
        response_mask=step.response_mask,
        logprobs=[0.0] * len(ids),
        model_response=reply,
    )
