"""The built-in sampler: an async front end to an engine, whose requests join and leave between steps."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Executor

from agent_r1.backends.protocols.sampler import Sample, SamplingParams
from agent_r1.engine.engines import Engine
from agent_r1.engine.request import Request
from agent_r1.errors import RunError
from agent_r1.model_input import ModelInput

FULL_PASS = 16
"""The number of requests that is worth waiting for: a step for so many takes little longer than one for one."""
MAX_WAITS = 4
LONGEST_WAIT = 0.05


class LocalSampler:
    """A sampler that runs an engine's steps on `executor`, so that the event loop stays free for environments."""

    def __init__(
        self,
        engine: Engine,
        eos_ids: Collection[int],
        decode: Callable[[list[int]], str],
        executor: Executor,
        never_sampled: tuple[int, ...] = (),
    ) -> None:
        self.engine, self._never_sampled = engine, never_sampled
        self._eos_ids = eos_ids
        self._decode = decode
        self._executor = executor
        self._waiting: deque[tuple[Request, asyncio.Future[Sample]]] = deque()
        self._active: dict[Request, asyncio.Future[Sample]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._most_at_once = 0
        self._step_seconds = 0.0

    @property
    def cache_tokens(self) -> int:
        return self.engine.capacity

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample:
        request = Request(prompt.array.tolist(), params, self._eos_ids, self._decode, never_sampled=self._never_sampled)
        if not prompt:
            raise ValueError("The prompt is empty: the model needs at least one token.")
        if request.max_length > self.engine.capacity:
            raise RunError(
                f"A prompt and reply of {request.max_length} tokens do not fit the sampler's cache of "
                f"{self.engine.capacity}. Raise actor_rollout_ref.rollout.cache_gb."
            )
        result: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, result))
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await result

    async def drain(self) -> None:
        if self._driver:
            await self._driver

    def drop_cache(self) -> None:
        """Clear the engine and cancel all requests. Call it while their event loop is not running, or after `drain`."""
        self._executor.submit(self.engine.clear).result()
        for result in [*self._active.values(), *(result for _, result in self._waiting)]:
            result.cancel()
        self._active.clear()
        self._waiting.clear()

    async def _drive(self) -> None:
        while self._waiting or self._active:
            if not self._active:
                await self._fill_pass()
            self._admit()
            self._most_at_once = max(self._most_at_once, len(self._active))
            started = time.monotonic()
            try:
                await asyncio.get_running_loop().run_in_executor(self._executor, self.engine.step)
            except Exception as error:
                self._fail_active(error)
            self._step_seconds = time.monotonic() - started
            self._retire()
            # Lets the flows that just got a reply send their next request in time for the coming step.
            await asyncio.sleep(0)

    async def _fill_pass(self) -> None:
        """While requests trickle in, wait for more, each time for as long as a step takes."""
        for _ in range(MAX_WAITS):
            if (count := len(self._waiting)) >= min(FULL_PASS, self._most_at_once):
                return
            await asyncio.sleep(min(self._step_seconds, LONGEST_WAIT))
            if len(self._waiting) == count:
                return

    def _admit(self) -> None:
        while self._waiting:
            request, result = self._waiting[0]
            if not result.cancelled():
                if not self.engine.admit(request):
                    return
                self._active[request] = result
            self._waiting.popleft()

    def _retire(self) -> None:
        for request, result in list(self._active.items()):
            if request.finish_reason and not result.cancelled():
                result.set_result(request.result())
            if result.done():
                self.engine.remove(request)
                del self._active[request]

    def _fail_active(self, error: Exception) -> None:
        # The failed step may have claimed slots that it never wrote.
        self.engine.clear()
        for result in self._active.values():
            if not result.done():
                result.set_exception(error)
        self._active.clear()
