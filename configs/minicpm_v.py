"""MiniCPM-V's config for every version, and the table of views that its processor hands to its model."""

import math
from dataclasses import fields
from typing import Any, NamedTuple

from transformers import AutoConfig, GraniteConfig, LlamaConfig, PreTrainedConfig, Qwen2Config, Qwen3Config
from transformers.configuration_utils import SubConfigSpec
from transformers.models.siglip import SiglipVisionConfig

from ..utils.errors import InputError
from .base import UNSET, MultimodalConfig

PLACEHOLDER = "<unk>"
NO_TIME = -1
_QWEN_STOPS = ("<|im_end|>", "<|endoftext|>")


class Release(NamedTuple):
    """What differs between the versions and is not recorded in their files."""

    name: str
    decoder: type[PreTrainedConfig]
    stop_tokens: tuple[str, ...]
    takes_video: bool = False
    numbers_images: bool = False  # Images carry `<image_id>`, and slices stand in `<slice>` tags of their own.
    groups_frames: bool = False

    @property
    def modalities(self) -> tuple[str, ...]:
        return ("image", "video") if self.takes_video else ("image",)


RELEASES = {
    release.name: release
    for release in (
        Release("2.0", GraniteConfig, ("</s>",)),
        Release("2.5", LlamaConfig, ("<|end_of_text|>", "<|eot_id|>")),
        Release("2.6", Qwen2Config, _QWEN_STOPS, takes_video=True, numbers_images=True),
        Release("4.0", LlamaConfig, ("<|im_end|>", "</s>"), takes_video=True, numbers_images=True),
        Release("4.5", Qwen3Config, _QWEN_STOPS, takes_video=True, numbers_images=True, groups_frames=True),
    )
}


def find_release(version: str | float) -> Release:
    name = str(version) if "." in str(version) else f"{version}.0"
    if name not in RELEASES:
        raise InputError(f"MiniCPM-V {version} is not supported. The supported versions are {', '.join(RELEASES)}.")
    return RELEASES[name]


class View(NamedTuple):
    """One row of `image_views` or `video_views`: an overview or a slice, which the tower sees alone."""

    rows: int  # Of patches.
    columns: int
    span: int  # Consecutive views of an item with the same number are resampled together.
    time: int  # 4.5's temporal id, or NO_TIME.
    padded_length: int  # The patch count that 2.5 pads the view to; elsewhere the view's own.

    @property
    def length(self) -> int:
        return self.rows * self.columns


# timm's arguments for the tower that 2.0's `vision_encoder` names.
_TIMM_TOWER: dict[str, Any] = {"img_size": 384, "embed_dim": 1152, "depth": 27, "num_heads": 16, "mlp_ratio": 3.7362}


class MiniCPMVConfig(MultimodalConfig):
    """The keys of the `openbmb/MiniCPM-V-*` checkpoints.

    The files keep the decoder's keys at the top level. They live in `text_config`, and can be read and set on this
    object as well.
    """

    model_type = "minicpmv"
    official_architecture = "MiniCPMV"
    image_token = PLACEHOLDER
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, "llama"),
        "vision_config": SubConfigSpec(SiglipVisionConfig),
    }

    text_config: PreTrainedConfig = UNSET
    vision_config: PreTrainedConfig = UNSET
    version: str | float | None = None
    query_num: int = 64
    patch_size: int = 14
    drop_vision_last_layer: bool = True
    batch_vision_input: bool = True
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if self.version is None:
            if "vision_encoder" in kwargs and "slice_mode" not in kwargs:
                raise InputError("This is a config of MiniCPM-V 1.0, which is not supported. Use 2.0 or later.")
            self.version = "2.0" if "vision_encoder" in kwargs else "2.5"
        if self.release.name == "2.0":
            self.vision_config = self._timm_tower(kwargs.get("vision_encoder_args", {}))
        elif isinstance(self.vision_config, dict):
            # The files call this one tower `idefics2`, `siglip` or `siglip_vision_model`.
            self.vision_config = {key: value for key, value in self.vision_config.items() if key != "model_type"}  # type: ignore[assignment]
        if not isinstance(self.text_config, PreTrainedConfig):
            decoder = {key: kwargs.pop(key) for key in self._decoder_keys() if key in kwargs}
            self.text_config = self.release.decoder(**(self.text_config or {}) | decoder)
        self.text_config.tie_word_embeddings = self.tie_word_embeddings
        if self.release.name == "2.0":
            self._scale_decoder(kwargs)
        super().__post_init__(**kwargs)
        self._shared_keys = self._decoder_keys()

    @property
    def release(self) -> Release:
        return find_release(self.version or "2.5")

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        return self.release.modalities

    def _decoder_keys(self) -> frozenset[str]:
        keys = frozenset({"rope_theta", "rope_scaling", *(field.name for field in fields(self.release.decoder))})
        return keys - {field.name for field in fields(type(self))}

    def _timm_tower(self, arguments: dict[str, Any]) -> SiglipVisionConfig:
        tower = _TIMM_TOWER | arguments
        return SiglipVisionConfig(
            hidden_size=tower["embed_dim"],
            intermediate_size=int(tower["embed_dim"] * tower["mlp_ratio"]),
            num_hidden_layers=tower["depth"],
            num_attention_heads=tower["num_heads"],
            image_size=tower["img_size"],
            patch_size=self.patch_size,
            hidden_act="gelu",
        )

    def _scale_decoder(self, keys: dict[str, Any]) -> None:
        """Express 2.0's scalings in Granite's terms."""
        text = self.text_config
        # Granite would scale image vectors too, so `scale_emb` is applied by the embedding table instead.
        text.embedding_multiplier = 1.0
        text.residual_multiplier = keys["scale_depth"] / math.sqrt(text.num_hidden_layers)
        text.logits_scaling = text.hidden_size / keys["dim_model_base"]
        text.attention_multiplier = (text.hidden_size // text.num_attention_heads) ** -0.5

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_shared_keys", ()):
            return getattr(self.text_config, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__.get("_shared_keys", ()):
            setattr(self.text_config, name, value)
        else:
            super().__setattr__(name, value)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        shared, decoder = values.pop("_shared_keys", ()), values.pop("text_config")
        if self.release.name == "2.0":
            del values["vision_config"]
        return values | {key: value for key, value in decoder.items() if key in shared}


class MiniCPMOConfig(MiniCPMVConfig):
    """MiniCPM-o 2.6, of which the vision part is loaded."""

    model_type = "minicpmo"
    official_architecture = "MiniCPMO"

    # The model card passes these to `from_pretrained`. They have no effect here.
    init_vision: bool = True
    init_audio: bool = True
    init_tts: bool = True
