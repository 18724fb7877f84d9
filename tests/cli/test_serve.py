"""`agent-r1 serve` on a model that is no run, asked with the real client."""

import base64
import re
import subprocess
import sys

import openai

from tests.helpers import vision


def test_any_model_is_served_and_sees_images(tmp_path):
    model, pixels = vision.save_model(tmp_path / "model"), vision.picture(1)
    url = f"data:image/png;base64,{base64.b64encode(vision.file_of(pixels)).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    command = [sys.executable, "-m", "agent_r1.cli", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+/v1", line)))
            reply = openai.OpenAI(base_url=address, api_key="x").chat.completions.create(
                model="model", messages=[{"role": "user", "content": content}], max_tokens=3
            )
        finally:
            server.kill()
    plain = [{"role": "user", "content": [{"type": "image"}, content[1]]}]
    assert reply.usage.prompt_tokens == len(vision.Plain(model).prompt_ids(plain, [pixels]))
    assert reply.usage.completion_tokens > 0
