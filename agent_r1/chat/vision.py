"""How a model takes images: its processor, and the placeholder tokens that each image becomes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers.utils import cached_file

from agent_r1.config.pretrained import absolute_path
from agent_r1.config.schema import ModelConfig
from agent_r1.errors import ConfigError, suggest
from agent_r1.images import Image, ImageError

KEY = "actor_rollout_ref.model.image_processor"
WITH_GRIDS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
"""The architectures whose image tokens have a row and a column as their position."""
ARCHITECTURES = ("idefics3", "gemma3", *WITH_GRIDS)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TENSORS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class View(NamedTuple):
    """What an image of some size becomes in a prompt."""

    ids: list[int]
    placeholders: int
    grid: tuple[int, int] | None


class Vision:
    """A model's side of images. Its processor is loaded only when the first image comes."""

    def __init__(self, path: str, config: Any, model: ModelConfig) -> None:
        self._path, self.settings, self._trust = path, model.image_processor, model.trust_remote_code
        self.architecture: str = config.model_type
        self.attends_both_ways = config.model_type == "gemma3"
        self.has_grids = config.model_type in WITH_GRIDS
        self.placeholder: int = config.image_token_id
        self.anchor: int = getattr(config, "boi_token_id", None) or self.placeholder
        """The token that a chat template writes for an image, and that the processor then expands."""
        self.frame = [getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        reserved = {self.placeholder, self.anchor, getattr(config, "video_token_id", None) or self.anchor}
        self.reserved = tuple(sorted(each for each in reserved if each < config.get_text_config().vocab_size))
        """The tokens that only an image may bring. They are never sampled, and never read from text."""
        self._view_of_size = lru_cache(4096)(self._view)

    @classmethod
    def of(cls, path: str, config: Any, model: ModelConfig) -> "Vision | None":
        """None for a model that takes no images here."""
        if config.model_type in ARCHITECTURES and any(processor_files(path)):
            return cls(path, config, model)
        return None

    def view(self, image: Image) -> View:
        return self._view_of_size(image.size)

    def tensors(self, image: Image) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        found = self._image_processor(images=[image.pixels()], return_tensors="pt")
        return {name: found[name] for name in TENSORS if name in found}

    def keyed(self, ids: np.ndarray, images: Sequence[Image]) -> np.ndarray:
        """The ids with each image's own token in place of its placeholders."""
        tokens = np.repeat([image.token for image in images], [self.view(image).placeholders for image in images])
        if len(places := np.flatnonzero(ids == self.placeholder)) != len(tokens):
            raise ImageError(f"the prompt has {len(places)} image tokens, but its images take {len(tokens)}.")
        ids = np.array(ids, np.int32)
        ids[places] = tokens
        return ids

    def spans(self, ids: np.ndarray) -> Iterator[tuple[Image, np.ndarray]]:
        """Each image in keyed ids, with the places of its placeholders."""
        places = np.flatnonzero(ids < 0)
        while len(places):
            image = Image.with_token(int(ids[places[0]]))
            own, places = np.split(places, [self.view(image).placeholders])
            yield image, own

    def _view(self, size: tuple[int, int]) -> View:
        from PIL import Image as PillowImage

        blank = PillowImage.new("RGB", size)
        try:
            if self.has_grids:
                patches = self._image_processor(images=[blank], return_tensors="pt")["image_grid_thw"][0]
                rows, columns = (patches[1:] // self._image_processor.merge_size).tolist()
                return View([self.placeholder] * rows * columns, rows * columns, (rows, columns))
            text = self._processor.tokenizer.convert_ids_to_tokens(self.anchor)
            ids = list(self._processor(text=[text], images=[[blank]], add_special_tokens=False)["input_ids"][0])
        except ValueError as error:
            raise ImageError(f"the model's processor refuses an image of {size[0]} x {size[1]}: {error}") from None
        return View(ids, ids.count(self.placeholder), None)

    @cached_property
    def _image_processor(self) -> Any:
        # transformers' lazy name for this class insists on torchvision, which the class does not need.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        register_pillow_processor()
        known = vars(AutoImageProcessor.from_pretrained(self._path, trust_remote_code=self._trust))
        known = {*known, *(("min_pixels", "max_pixels") if self.has_grids else ())}
        if unknown := sorted(self.settings.keys() - known):
            raise ConfigError(f"{KEY}: the model's processor has no '{unknown[0]}'. {suggest(unknown[0], known)}")
        return AutoImageProcessor.from_pretrained(self._path, trust_remote_code=self._trust, **self.settings)

    @cached_property
    def _processor(self) -> Any:
        # Qwen's is not needed, and would load one for videos, which takes torchvision.
        from transformers import AutoProcessor

        pixels = self._image_processor
        processor = AutoProcessor.from_pretrained(self._path, trust_remote_code=self._trust)
        processor.image_processor = pixels
        return processor


def register_pillow_processor() -> None:
    """Let SmolVLM load without torchvision. transformers 5.9 asks for it because a comment in this class names it."""
    from transformers import Idefics3Config
    from transformers.models.auto.image_processing_auto import AutoImageProcessor, get_image_processor_class_from_name

    if getattr(get_image_processor_class_from_name("Idefics3ImageProcessorPil"), "is_dummy", False):
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        classes: dict[str, type] = {"pil": Idefics3ImageProcessorPil}
        AutoImageProcessor.register(Idefics3Config, image_processor_classes=classes, exist_ok=True)


def processor_files(path: str) -> Iterator[Path]:
    for name in PROCESSOR_FILES:
        try:
            if file := cached_file(absolute_path(path), name):
                yield Path(file)
        except OSError:
            continue


def copy_processor(source: str, folder: Path, settings: Mapping[str, Any] | None = None) -> None:
    """Copy a model's processor into `folder`, with the run's settings, so that a server prepares images alike."""
    for file in processor_files(source):
        if not (target := folder / file.name).exists():
            target.write_bytes(file.read_bytes())
        if settings and file.name != PROCESSOR_FILES[2]:
            stored = json.loads(target.read_bytes())
            (stored if file.name == PROCESSOR_FILES[1] else stored.get("image_processor", {})).update(settings)
            target.write_text(json.dumps(stored, indent=2), encoding="utf-8")
