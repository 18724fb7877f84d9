"""SmolVLM's processor for vLLM on a CPU, where there is no torchvision."""

from typing import Any

from transformers import Idefics3Config
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil as Stock


class Idefics3ImageProcessorPil(Stock):
    """transformers finds it by this name."""

    def get_number_of_image_patches(self, *args: Any, **kwargs: Any) -> Any:
        # transformers 5.9 counts no patch in a picture of one tile, and vLLM would then encode nothing.
        patches, rows, columns = super().get_number_of_image_patches(*args, **kwargs)
        return max(1, patches), rows, columns


def register() -> None:
    classes: dict[str, type] = {"pil": Idefics3ImageProcessorPil}
    AutoImageProcessor.register(Idefics3Config, image_processor_classes=classes, exist_ok=True)
