"""Guards on verl's transfer of weights from a rank to vLLM, which goes over a ZeroMQ socket in /tmp."""

import os
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

import zmq

from agent_r1.backends.verl.cluster import SOCKET_OFFSET

SILENCE_SECONDS = 300.0
SECONDS_TO_OPEN_THE_SOCKET = 1.0


def guard(adapter: Any) -> None:
    """Patch verl's ServerAdapter to use a socket name of this run's own, and to fail where it would hang."""
    # The socket is named by Ray's job id, which is the same in every Ray that a run starts. The receiver adds this too.
    stem, _, rank = adapter.zmq_handle.removesuffix(".sock").rpartition("-")
    adapter.zmq_handle = f"{stem}-{int(rank) + int(os.environ[SOCKET_OFFSET])}.sock"

    execute, update = adapter._execute_method, adapter.update_weights
    receiving: Future[Any] | None = None

    async def execute_and_watch(method: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal receiving
        answer = await execute(method, *args, **kwargs)
        if answer is not None and kwargs.get("non_block"):
            receiving = answer.future()
            receiving.add_done_callback(partial(_wake_sender_on_failure, zmq.Context.instance()))
        return answer

    async def update_or_explain(*args: Any, **kwargs: Any) -> None:
        context: zmq.Context[Any] = zmq.Context.instance()
        for option in (zmq.RCVTIMEO, zmq.SNDTIMEO):
            context.setsockopt(option, int(1000 * SILENCE_SECONDS))
        context.setsockopt(zmq.LINGER, 0)
        try:
            await update(*args, **kwargs)
        except (zmq.Again, zmq.ContextTerminated):
            if receiving is not None and receiving.done():
                receiving.result()
            raise TimeoutError(f"vLLM took no weights for {SILENCE_SECONDS:g} s.") from None

    adapter._execute_method, adapter.update_weights = execute_and_watch, update_or_explain


def _wake_sender_on_failure(context: "zmq.Context[Any]", receiving: Future[Any]) -> None:
    """Unblock the sender if the receiver has failed. verl would wait on its socket before looking at the error."""
    if receiving.exception():
        threading.Timer(SECONDS_TO_OPEN_THE_SOCKET, context.term).start()
