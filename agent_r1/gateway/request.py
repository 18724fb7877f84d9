"""A chat completion request: what is accepted, and the plain messages that it stands for."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from agent_r1.chat import hermes
from agent_r1.chat.format import check_template_arguments
from agent_r1.config.fields import as_list
from agent_r1.content import Images
from agent_r1.trajectory import Message

Json = dict[str, Any]
WITHOUT_EFFECT = {
    *("model", "user", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("seed", "reasoning_effort", "verbosity", "prompt_cache_options", "prediction", "moderation", "response_format"),
}
SET_BY_THE_RUN = ("temperature", "top_p", "top_k")
LEFT_OFF = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}
"""Sampling penalties and filters, each with its neutral value. Others are accepted but ignored, to stay on-policy."""
NEUTRAL = {
    "n": 1,
    "background": False,
    "logit_bias": {},
    "top_logprobs": 0,
    "modalities": ["text"],
}
"""Options that are accepted only at these values, since any other would change sampling."""
REASONING = AliasChoices("reasoning_content", "reasoning")


class Refusal(Exception):
    """An HTTP error for the client, with a body in OpenAI's format."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only texts and images are supported")
    return "\n".join(part["text"] for part in content)


def _if_text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


class Function(BaseModel):
    name: str
    arguments: str = ""


class FunctionUse(BaseModel):
    id: str | None = None
    function: Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)] = ""
    tool_calls: list[FunctionUse] | None = None
    tool_call_id: str | None = None
    reasoning_content: Annotated[str | None, BeforeValidator(_if_text), Field(validation_alias=REASONING)] = None

    def structured(self) -> Message:
        return self.model_dump(exclude_none=True) | {"role": self.role.replace("developer", "system")}

    def as_reply(self) -> str:
        calls = [(use.function.name, use.function.arguments) for use in self.tool_calls or []]
        return hermes.join_reply(self.content, calls) if calls else self.content


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    tools: list[FunctionUse] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionUse = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)] = []
    logprobs: bool = False
    stream: bool = False
    stream_options: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    _images: Images = {}
    """The images for which the messages have marks."""

    @property
    def anchor(self) -> str:
        """The step's anchor: `metadata.anchor` if the flow gives one, or else the messages since the last reply."""
        last = next((at for at in reversed(range(len(self.messages))) if self.messages[at].role == "assistant"), -1)
        return str(self.metadata.get("anchor", "\n".join(message.content for message in self.messages[last + 1 :])))

    @property
    def takes_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def check_sampling(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name not in (*WITHOUT_EFFECT, *SET_BY_THE_RUN, *LEFT_OFF) and (
                name not in NEUTRAL or value != NEUTRAL[name]
            ):
                raise Refusal(f"{name}={value!r:.60} is not supported. Leave it out.", name, "unsupported_parameter")
        try:
            if self.chat_template_kwargs:
                check_template_arguments(self.chat_template_kwargs)
        except ValueError as error:
            raise Refusal(f"chat_template_kwargs: {error}.", "chat_template_kwargs") from None
        names = [tool.function.name for tool in self.tools or []]
        if isinstance(self.tool_choice, FunctionUse) and self.tool_choice.function.name not in names:
            raise Refusal(
                f"tool_choice names '{self.tool_choice.function.name}', which is not in tools.", "tool_choice"
            )
        if self.tool_choice == "required" and not names:
            raise Refusal("tool_choice is 'required', but there are no tools.", "tool_choice")

    def plain_messages(self, as_sampled: Callable[[str], str] = lambda text: text) -> list[Message]:
        """The messages as only roles and texts, which every chat template takes, with tool calls in Hermes format.

        Arguments stay text, so invalid JSON does no harm.
        """
        plain: list[Message] = []
        for role, run in groupby(self.messages, lambda message: message.role):
            if role == "tool":
                plain.append({"role": "user", "content": hermes.format_results([message.content for message in run])})
            elif role == "assistant":
                plain += [
                    {"role": role, "content": as_sampled(message.as_reply())}
                    | ({"reasoning_content": message.reasoning_content} if message.reasoning_content else {})
                    for message in run
                ]
            else:
                plain += [{"role": role.replace("developer", "system"), "content": message.content} for message in run]
        return plain


def read_body(body: bytes) -> dict[str, Any]:
    """Parse a request's JSON body, and drop its null fields."""
    try:
        fields = json.loads(body)
        if not isinstance(fields, dict):
            raise ValueError("it is not an object")
        if hermes.nests_too_deep(fields):
            raise ValueError(f"it nests more than {hermes.MAX_NESTING} levels deep")
        # A lone surrogate is valid JSON, but no text that a tokenizer or a file takes.
        if not body.isascii() or b"\0" in body or b"\\u" in body:
            json.dumps(fields, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not a JSON request: {error}.") from None
    return _present(fields)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def parse(fields: dict[str, Any]) -> tuple[ChatRequest, dict[str, Any]]:
    """Validate a request, and return it both as a `ChatRequest` and as plain fields."""
    fields = _present(fields)
    try:
        match fields.get("tool_choice"):
            case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list() as allowed}}:
                names = [FunctionUse.model_validate(tool).function.name for tool in allowed]
                tools = [
                    tool
                    for tool in as_list(fields.get("tools"))
                    if FunctionUse.model_validate(tool).function.name in names
                ]
                fields |= {"tool_choice": mode, "tools": tools}
        return ChatRequest.model_validate(fields), fields
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise Refusal(f"{place}: {problem['msg']}.", place) from None
