"""Images for a vLLM server, which prepares each once and is then told where its tokens lie."""

import asyncio
from collections import OrderedDict
from typing import Any

import numpy as np

from agent_r1.chat.vision import KEY, Vision
from agent_r1.errors import RunError
from agent_r1.images import Image
from agent_r1.services.http import ServiceClient

KEPT_IMAGES = 64


class ServerImages:
    def __init__(self, client: ServiceClient, vision: Vision) -> None:
        self._client, self._vision = client, vision
        self._prepared: OrderedDict[str, asyncio.Future[str]] = OrderedDict()

    async def features(self, ids: np.ndarray, salt: str) -> dict[str, Any]:
        """The `features` of a request with these keyed ids. vLLM keeps an image's encoding under its key and `salt`."""
        spans = list(self._vision.spans(ids))
        if any(places[-1] - places[0] >= len(places) for _, places in spans):
            raise RunError(
                "vLLM's server takes no image that is cut into tiles along with token ids. Sample with the built-in "
                f"sampler or through verl or, for SmolVLM on a CPU, set '{KEY}={{size:{{longest_edge:512}}}}'."
            )
        return {
            "mm_hashes": {"image": [image.key + salt for image, _ in spans]},
            "mm_placeholders": {"image": [{"offset": int(places[0]), "length": len(places)} for _, places in spans]},
            "kwargs_data": {"image": [await asyncio.shield(self._once(image)) for image, _ in spans]},
        }

    def _once(self, image: Image) -> asyncio.Future[str]:
        known = self._prepared.pop(image.key, None)
        if known is None or (known.done() and (known.cancelled() or known.exception())):
            known = asyncio.ensure_future(self._prepare(image))
        self._prepared[image.key] = known
        if len(self._prepared) > KEPT_IMAGES:
            self._prepared.popitem(last=False)
        return known

    async def _prepare(self, image: Image) -> str:
        content = [{"type": "image_url", "image_url": {"url": image.portable_url}}]
        request = {"messages": [{"role": "user", "content": content}], "mm_processor_kwargs": self._vision.settings}
        rendered = await self._client.post("v1/chat/completions/render", request | {"max_tokens": 1})
        if (count := rendered["token_ids"].count(self._vision.placeholder)) != self._vision.view(image).placeholders:
            raise RunError(f"vLLM makes {count} tokens of an image, unlike the model's processor. Check {KEY}.")
        return str(rendered["features"]["kwargs_data"]["image"][0])
