"""The config of Intern-S1 and Intern-S1-mini."""

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .base import UNSET, MultimodalConfig


class InternS1VisionConfig(PreTrainedConfig):
    """InternViT: with LayerNorm in mini, with RMS norms and stochastic depth in Intern-S1."""

    model_type = "interns1_vision"

    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    image_size: int | list[int] = 448
    patch_size: int | list[int] = 14
    hidden_act: str = "gelu"
    norm_type: str = "layer_norm"
    layer_norm_eps: float = 1e-6
    layer_scale_init_value: float = 0.1
    attention_bias: bool = False
    attention_dropout: float = 0.0
    drop_path_rate: float = 0.0
    use_qk_norm: bool = False
    use_mean_pooling: bool = True
    use_absolute_position_embeddings: bool = True

    @property
    def tile_shape(self) -> tuple[int, int]:
        return _pair(self.image_size)

    @property
    def patch_shape(self) -> tuple[int, int]:
        return _pair(self.patch_size)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches in a tile."""
        return self.tile_shape[0] // self.patch_shape[0], self.tile_shape[1] // self.patch_shape[1]


class InternS1Config(MultimodalConfig):
    """The keys of the `internlm/Intern-S1*` checkpoints."""

    model_type = "interns1"
    official_architecture = "InternS1ForConditionalGeneration"
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, "qwen3"),
        "vision_config": SubConfigSpec(InternS1VisionConfig),
    }

    text_config: PreTrainedConfig = UNSET
    vision_config: InternS1VisionConfig = UNSET
    image_token_id: int = 152957
    downsample_ratio: float = 0.5
    projector_hidden_act: str = "gelu"
    vision_feature_layer: int = -1
    vision_feature_select_strategy: str = "default"
    tie_word_embeddings: bool = False

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        return ("image", "video")

    @property
    def video_token_id(self) -> int:
        """Frames fill the same placeholder as tiles."""
        return self.image_token_id

    @property
    def cell_side(self) -> int:
        """A token joins a square of patches with this side."""
        return round(1 / self.downsample_ratio)

    @property
    def tokens_per_tile(self) -> int:
        rows, columns = self.vision_config.grid
        return rows * columns // self.cell_side**2

    @property
    def output_router_logits(self) -> bool:
        return getattr(self.text_config, "output_router_logits", False)

    @output_router_logits.setter
    def output_router_logits(self, value: bool) -> None:
        self.text_config.output_router_logits = value


def _pair(value: int | list[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])
