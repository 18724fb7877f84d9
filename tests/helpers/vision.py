"""Tiny random models that see, with their families' real processors, and plain transformers as their oracle."""

import io
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from agent_r1 import AgentEnv, Observation
from agent_r1.chat.vision import register_pillow_processor
from tests.helpers import tiny
from tests.helpers.families import DELTA
from tests.helpers.support import read_rollouts, write_jsonl

QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
SMOL_TOKENS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP |= {"image_size": 32, "patch_size": 8}
QWEN = {"hidden_size": 32, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
QWEN |= {"initializer_range": 0.2}
NAMES = ["SmolVLM", "Qwen2.5-VL", "Qwen3-VL", "Qwen3.5", "Gemma 3"]


def _template(image):
    """Like SmolVLM's own, it takes only lists of parts."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}{% if part.type == 'image' %}"
        + image
        + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(image, special, **more):
    backend = tiny.byte_tokenizer().backend_tokenizer
    backend.add_special_tokens(special)
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|im_end|>")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_template(image), **ends, **more)


def save_model(folder, name="SmolVLM", **changes):
    shape = {**tiny.SHAPE, **changes}
    if name == "SmolVLM":
        tokenizer = _tokenizer("<image>", SMOL_TOKENS)
        pixels = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = transformers.Idefics3Processor(pixels, tokenizer, 4, tokenizer.chat_template)
        kinds, own = ("idefics3", "llama"), {"vision_config": SIGLIP, "scale_factor": 2, "pad_token_id": 0}
        own |= {"image_token_id": processor.image_token_id}
    elif name == "Gemma 3":
        tokenizer = _tokenizer("<start_of_image>", list(GEMMA_TOKENS.values()), extra_special_tokens=GEMMA_TOKENS)
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        processor = transformers.Gemma3Processor(pixels, tokenizer, tokenizer.chat_template, image_seq_length=4)
        kinds, own = ("gemma3", "gemma3_text"), {"vision_config": SIGLIP, "mm_tokens_per_image": 4}
        own |= {f"{key}_index": tokenizer.convert_tokens_to_ids(token) for key, token in GEMMA_TOKENS.items()}
        shape |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    else:
        tokenizer = _tokenizer("".join(QWEN_TOKENS[:3]), QWEN_TOKENS)
        processor = _qwen_pixels()
        ids = zip(("vision_start", "image", "vision_end", "video"), QWEN_TOKENS, strict=True)
        own = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(token) for key, token in ids}
        kind = {"Qwen2.5-VL": "qwen2_5_vl", "Qwen3-VL": "qwen3_vl", "Qwen3.5": "qwen3_5"}[name]
        more = {"window_size": 16, "fullatt_block_indexes": [1]} if kind == "qwen2_5_vl" else {}
        more |= {"deepstack_visual_indexes": [0, 1]} if kind == "qwen3_vl" else {}
        kinds, own["vision_config"] = (kind, f"{kind}_text"), QWEN | more
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
        shape |= {"rope_parameters": rope} | (DELTA if kind == "qwen3_5" else {})
    torch.manual_seed(0)
    text = AutoConfig.for_model(kinds[1], **shape, vocab_size=len(tokenizer))
    config = AutoConfig.for_model(kinds[0], text_config=text, **own)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for key, weight in model.named_parameters():
        # As they start, these would make every picture look alike.
        if "projector.mm_input" in key or "connector" in key:
            torch.nn.init.normal_(weight, std=0.2)
    for part in (model, processor, tokenizer):
        part.save_pretrained(folder)
    return folder


def _qwen_pixels():
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})


def picture(seed, size=(32, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def file_of(pixels, kind="PNG", **options):
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Plain:
    """A saved model and its processor, as a user of transformers calls them."""

    def __init__(self, folder):
        register_pillow_processor()
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.is_qwen = "qwen" in self.model.config.model_type
        self.processor = _qwen_processor(folder) if self.is_qwen else AutoProcessor.from_pretrained(folder)

    def prompt_ids(self, messages, pictures):
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return list(self.processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0])

    def logprobs(self, prompt, reply, pictures):
        ids = torch.tensor([[*prompt, *reply]])
        inputs = {}
        if pictures:
            inputs = dict(self.processor.image_processor(images=[pictures], return_tensors="pt"))
            inputs = {name: each for name, each in inputs.items() if name not in ("num_crops", "rows", "cols")}
            is_image = (ids == self.model.config.image_token_id).long()
            if self.model.config.model_type != "idefics3":
                inputs["mm_token_type_ids" if self.is_qwen else "token_type_ids"] = is_image
        logits = self.model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), reply]


def _qwen_processor(folder):
    """Qwen's own, without the part for videos, which needs torchvision."""

    class WithoutVideos(transformers.Qwen2_5_VLProcessor):
        check_argument_for_proper_class = partial(lambda *_: None)

    return WithoutVideos(_qwen_pixels(), transformers.AutoTokenizer.from_pretrained(folder), None)


def pictures_of(number):
    """What the gallery shows at each turn. Tasks differ only in their pictures, some of which come again."""
    return [[picture(number), picture(100, (24, 40))], [], [picture(number + 50), picture(number)]]


class Gallery(AgentEnv):
    stays_in_trainer = True

    def reset(self, **row):
        self.turns, self.messages, self.shown = pictures_of(row["seed"]), [], []
        return self._next()

    def step(self, action):
        self.messages.append({"role": "assistant", "content": action.text})
        return (self._next(), 0.0, False, {}) if self.turns else (None, sum(action.token_ids) % 7 / 7, True, {})

    def _next(self):
        self.shown += (new := self.turns.pop(0))
        self.messages.append({"role": "user", "content": "See" + " <image>" * len(new)})
        return Observation(messages=list(self.messages), images=list(self.shown))


def gallery_run(model, folder):
    """Overrides for a run of three turns with four pictures."""
    tasks = write_jsonl(folder / "tasks.jsonl", [{"seed": number} for number in range(2)])
    return [
        *(f"model.path={model}", f"data.train_files={tasks}", f"data.val_files={tasks}", "rollout.n=3"),
        *("agent.default_agent_flow=agent_env_loop", f"agent.flow_args.env_type='{__name__}:Gallery'"),
        "data={train_batch_size:2,max_response_length:4,max_prompt_length:400}",
        *("trainer.total_training_steps=2", "trainer.save_freq=1", "actor.optim.lr=1e-2", "agent.isolation=thread"),
        f"trainer.default_local_dir={folder / 'run'}",
    ]


def stored_pictures(run, row):
    return [Image.open(run / "images" / key) for key in row["images"]]


@torch.no_grad()
def assert_sampled_by(model, run, name, tolerance=1e-4):
    plain, rows = Plain(model), read_rollouts(run, name)
    assert max(len(row["images"]) for row in rows) == 4
    for row in rows:
        expected = plain.logprobs(row["prompt_ids"], row["response_ids"], stored_pictures(run, row))
        np.testing.assert_allclose(row["logprobs"], expected, atol=tolerance)
