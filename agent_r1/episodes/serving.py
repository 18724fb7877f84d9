"""The gateway without episodes: each request is answered on its own, and nothing is kept for training."""

import secrets
from typing import Any

from aiohttp import web

from agent_r1.backends.protocols.sampler import Sampler, SamplingParams
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.episodes.history_budget import HistoryBudget
from agent_r1.episodes.recorder import Recorder
from agent_r1.gateway.request import SET_BY_THE_RUN, Refusal
from agent_r1.gateway.responders import OwnModel
from agent_r1.gateway.routing import HOST
from agent_r1.gateway.server import Gateway
from agent_r1.gateway.session import Session

REMEMBERED = 10_000
"""How many responses and response items are kept for previous_response_id."""


class PolicyServer(Gateway):
    prefix = ""

    def __init__(self, name: str, config: Config, chat: ChatFormat, sampler: Sampler) -> None:
        super().__init__()
        self._name, self._config, self._chat, self._sampler = name, config, chat, sampler
        self._memory: dict[str, Any] = {}

    def find(self, request: web.Request, fields: dict[str, Any]) -> tuple[Session, int]:
        # A web page must not reach it, whether by another name for this address or from another origin.
        if request.url.host not in (HOST, "localhost") or "Origin" in request.headers:
            raise Refusal("This server answers only programs on its own machine.", status=403)
        rollout = self._config.actor_rollout_ref.rollout
        sampling = {name: fields.get(name, getattr(rollout.val_kwargs, name)) for name in SET_BY_THE_RUN}
        try:
            params = SamplingParams(
                max_tokens=self._config.data.max_response_length, stop=tuple(rollout.stop), **sampling
            )
        except (TypeError, ValueError) as error:
            raise Refusal(str(error)) from None
        seed = str(fields.get("seed", secrets.token_hex(8)))
        recorder = Recorder(self._sampler, self._chat, params, self._config, HistoryBudget(0), seed, 0)
        session = Session(
            self.url,
            self._name,
            lambda role: OwnModel(recorder, self._chat, lambda warning: None),
            self._config.data.fetch_images,
        )
        while len(self._memory) > REMEMBERED:
            del self._memory[next(iter(self._memory))]
        session.memory = self._memory
        session.url_for("agent")
        return session, 0
