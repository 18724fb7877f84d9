"""The fields with which data sets mark a turn of a demonstration as context only. Each is honoured, or refused."""

import re
from typing import Any

from agent_r1.trajectory import Message

MEANS_TRAINED = (
    "weight",
    "loss",
    "loss_mask",
    "loss_weight",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
    "learn",
)
MEANS_SKIPPED = ("masked", "ignore", "skip")
MAY_BE_A_MARK = re.compile(r"(?i)train|loss|mask|weight|label|learn|ignore|skip|supervis")
HARMLESS = re.compile(r"(?i)(.*_)?(id|index|name|turn|step|time|timestamp|created|at|tokens|eot)")
TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
REMEDY = "Mark a reply with weight 0 to leave it out, and remove that field."


def take_marks(message: Message) -> bool:
    """Remove a message's loss marks, such as `weight`, and return whether it is trained."""
    is_reply, verdicts = message["role"] == "assistant", {}
    for name in [name for name in message if name not in ("role", "content", "tool_calls")]:
        plain, truth = str(name).strip().lower(), _truth(message[name])
        if plain in (*MEANS_TRAINED, *MEANS_SKIPPED):
            if truth is None:
                raise ValueError(f"a message has the {name} {message[name]!r:.30}. Give 1 or 0, or true or false.")
            verdicts[plain] = truth == (plain in MEANS_TRAINED)
            del message[name]
        elif MAY_BE_A_MARK.search(plain) or (is_reply and truth is not None and not HARMLESS.fullmatch(plain)):
            raise ValueError(f"a message has the field '{name}', which may say whether it is trained. {REMEDY}")
    if len(set(verdicts.values())) > 1:
        raise ValueError(f"a message's fields {' and '.join(verdicts)} contradict each other. Remove one.")
    # Files commonly give every turn the weight 1, which only a reply has a use for.
    if not is_reply and (asking := [name for name, trained in verdicts.items() if trained and name != "weight"]):
        raise ValueError(f"'{asking[0]}' asks to train a {message['role']} message, but only replies are. Remove it.")
    return is_reply and all(verdicts.values())


def refuse_other_marks(row: dict[str, Any], messages: list[Any]) -> None:
    """Raise if the row, or a part of a message, has a field that may be a loss mark. Only a message's own count."""
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    found = [name for part in parts for name, value in part.items() if value is not None and MAY_BE_A_MARK.search(name)]
    found += [name for name, value in row.items() if re.search("(?i)loss|mask", name) and value not in (None, "")]
    if found:
        raise ValueError(f"the field '{found[0]}' may say what is trained, but only a message's own can. {REMEDY}")


def _truth(value: Any) -> bool | None:
    return TRUTH.get(str(value).strip().lower().removesuffix(".0"))
