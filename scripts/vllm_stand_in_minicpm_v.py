"""What vLLM asks of MiniCPM-V's own code in order to serve a golden's text."""

from typing import Any

from transformers import PreTrainedConfig, SiglipVisionConfig, TokenizersBackend


class MiniCPMVConfig(PreTrainedConfig):
    model_type = "minicpmv"

    def __init__(self, vision_config: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self.vision_config = SiglipVisionConfig(**vision_config or {})
        self.max_position_embeddings = kwargs.pop("max_position_embeddings", 4096)
        self.rope_parameters = {"rope_type": "default", "rope_theta": kwargs.pop("rope_theta", 1e4)}
        self.rope_parameters |= kwargs.pop("rope_scaling", None) or {}
        super().__init__(**kwargs)


class MiniCPMVTokenizerFast(TokenizersBackend):
    pass
