"""The configs of Qwen2.5-Omni's thinker, alone or within the full checkpoint, and the rules of its time axis."""

from copy import deepcopy
from dataclasses import fields
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec
from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni as stock

from .base import UNSET, MultimodalConfig


# transformers' registries look configs up by class name, so these names keep its tokenizer and preprocessors working.
class Qwen2_5OmniThinkerConfig(MultimodalConfig):
    """A checkpoint of the thinker alone, as fine-tuning tools write it."""

    model_type = "qwen2_5_omni_thinker"
    official_architecture = "Qwen2_5OmniThinkerForConditionalGeneration"
    attribute_map = {f"{modality}_token_id": f"{modality}_token_index" for modality in ("image", "video", "audio")}
    sub_configs_defaults = {
        "text_config": SubConfigSpec(stock.Qwen2_5OmniTextConfig),
        "vision_config": SubConfigSpec(stock.Qwen2_5OmniVisionEncoderConfig),
        "audio_config": SubConfigSpec(stock.Qwen2_5OmniAudioEncoderConfig),
    }

    text_config: PreTrainedConfig = UNSET
    vision_config: PreTrainedConfig = UNSET
    audio_config: PreTrainedConfig = UNSET
    image_token_index: int = 151655
    video_token_index: int = 151656
    audio_token_index: int = 151646
    eos_token_id: int | list[int] | None = None
    position_id_per_seconds: int = 25
    seconds_per_chunk: float = 2
    tie_word_embeddings: bool = False

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        return ("image", "video", "audio")


_THINKER_FIELDS = {field.name for field in fields(Qwen2_5OmniThinkerConfig)}
_THINKER_FIELDS -= {field.name for field in fields(MultimodalConfig)}


class Qwen2_5OmniConfig(Qwen2_5OmniThinkerConfig):
    """The `Qwen/Qwen2.5-Omni-*` checkpoints. The keys under their `thinker_config` are this object's own."""

    model_type = "qwen2_5_omni"
    official_architecture = "Qwen2_5OmniModel"

    def __post_init__(self, **kwargs: Any) -> None:
        self._other_thinker_keys = dict(kwargs.pop("thinker_config", None) or {})
        for name in _THINKER_FIELDS & self._other_thinker_keys.keys():
            setattr(self, name, self._other_thinker_keys.pop(name))
        super().__post_init__(**kwargs)

    @property
    def thinker_config(self) -> "Qwen2_5OmniConfig":
        return self

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        thinker = deepcopy(values.pop("_other_thinker_keys")) | {name: values.pop(name) for name in _THINKER_FIELDS}
        if values.get("dtype"):  # transformers' thinker loads in the dtype of this section.
            thinker |= dict.fromkeys(thinker.keys() & {"dtype", "torch_dtype"}, values["dtype"])
        return values | {"thinker_config": thinker, "text_config": thinker["text_config"]}  # PEFT reads sizes there.

    def to_diff_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_diff_dict().items() if key != "text_config"}


def audio_tokens(frames: int) -> int:
    """A strided convolution halves the mel frames, and pooling halves them again."""
    return (frames + 1) // 2 // 2


def patch_times(patches: int, seconds_per_patch: float | torch.Tensor, per_second: int) -> torch.Tensor:
    """The time positions of a video's temporal patches. The product is taken in float32, as in training."""
    return (torch.arange(patches) * torch.as_tensor(seconds_per_patch).cpu().float() * per_second).long()
