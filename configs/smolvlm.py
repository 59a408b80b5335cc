"""The configs of SmolVLM and SmolVLM2, and their rule for how many tokens a tile takes."""

import transformers

from .base import UNSET, MultimodalConfig


class SmolConfig(MultimodalConfig):
    """What SmolVLM and SmolVLM2 share. Their checkpoints have the same keys under different model types."""

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        return ("image", "video")

    @property
    def video_token_id(self) -> int:
        return self.image_token_id

    @property
    def token_size(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.vision_config.patch_size * self.scale_factor

    @property
    def tokens_per_tile(self) -> int:
        return (self.vision_config.image_size // self.token_size) ** 2


# transformers' registries look configs up by class name, so these names keep its own classes working with ours.
class Idefics3Config(SmolConfig, transformers.Idefics3Config):
    """The keys of SmolVLM's and Idefics3's checkpoints."""

    model_type = "idefics3"
    official_architecture = "Idefics3ForConditionalGeneration"
    stock_class = transformers.Idefics3Config

    text_config: transformers.PreTrainedConfig = UNSET
    vision_config: transformers.PreTrainedConfig = UNSET


class SmolVLMConfig(SmolConfig, transformers.SmolVLMConfig):
    """The keys of SmolVLM2's checkpoints."""

    model_type = "smolvlm"
    official_architecture = "SmolVLMForConditionalGeneration"
    stock_class = transformers.SmolVLMConfig

    text_config: transformers.PreTrainedConfig = UNSET
    vision_config: transformers.PreTrainedConfig = UNSET
