"""The families, and their registration with transformers' Auto classes."""

from typing import Any, NamedTuple

from transformers import (
    IMAGE_PROCESSOR_MAPPING,
    VIDEO_PROCESSOR_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from .modeling.causal_lm import MultimodalForCausalLM
from .modeling.deepseek_v4 import DeepseekVisionForCausalLM
from .modeling.intern_s1 import InternS1ForCausalLM
from .modeling.llava_onevision import OneVisionForCausalLM
from .modeling.minicpm_v import MiniCPMOForCausalLM, MiniCPMVForCausalLM
from .modeling.qwen2_5_omni import OmniForCausalLM, OmniThinkerForCausalLM
from .processors.base import MultimodalProcessor
from .processors.deepseek_v4 import DeepseekV4VisionProcessor
from .processors.intern_s1 import InternS1Processor, InternS1VideoProcessor
from .processors.intern_s1_tokenizer import InternS1Tokenizer
from .processors.llava_onevision import LlavaOnevisionProcessor
from .processors.minicpm_v import MiniCPMOProcessor, MiniCPMVProcessor
from .processors.minicpm_v_slicing import MiniCPMVImageProcessor
from .processors.minicpm_v_tokenizer import LlamaTokenizerWrapper, MiniCPMOTokenizer, MiniCPMVTokenizer
from .processors.qwen2_5_omni import Qwen2_5OmniProcessor


class Family(NamedTuple):
    name: str
    model: type[MultimodalForCausalLM]
    processor: type[MultimodalProcessor]
    tokenizers: tuple[type, ...] = ()  # Each named as in the checkpoints' files, without `Fast`.
    # Only where the checkpoints name remote code for them, which a pipeline would otherwise offer to run.
    image_processor: type | None = None
    video_processor: type | None = None
    auto_model_has_head: bool = False  # For model cards that generate with what `AutoModel` gives.


_MINICPM: dict[str, Any] = {
    "image_processor": MiniCPMVImageProcessor,
    "video_processor": MiniCPMVImageProcessor,
    "auto_model_has_head": True,
}

FAMILIES = (
    Family("LLaVA-OneVision", OneVisionForCausalLM, LlavaOnevisionProcessor),
    Family("MiniCPM-V", MiniCPMVForCausalLM, MiniCPMVProcessor, (MiniCPMVTokenizer, LlamaTokenizerWrapper), **_MINICPM),
    Family("MiniCPM-o", MiniCPMOForCausalLM, MiniCPMOProcessor, (MiniCPMOTokenizer,), **_MINICPM),
    Family(
        "Intern-S1",
        InternS1ForCausalLM,
        InternS1Processor,
        (InternS1Tokenizer,),
        video_processor=InternS1VideoProcessor,
    ),
    Family("Qwen2.5-Omni", OmniForCausalLM, Qwen2_5OmniProcessor),
    Family("Qwen2.5-Omni", OmniThinkerForCausalLM, Qwen2_5OmniProcessor),
    Family("DeepSeek-V4-Flash-Vision", DeepseekVisionForCausalLM, DeepseekV4VisionProcessor),
)


def register(family: Family) -> None:
    config = family.model.config_class
    AutoConfig.register(config.model_type, config, exist_ok=True)
    AutoModel.register(
        config, family.model if family.auto_model_has_head else family.model.backbone_class, exist_ok=True
    )
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM):
        auto_class.register(config, family.model, exist_ok=True)
    # With label smoothing, `Trainer` shifts the labels only for the classes named here. The key is no model type,
    # so no lookup finds it.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[f"polyvlm/{config.model_type}"] = family.model.__name__

    AutoProcessor.register(config, family.processor, exist_ok=True)
    # `AutoProcessor` searches its own names before the registered classes.
    PROCESSOR_MAPPING_NAMES.pop(config.model_type, None)

    pixels = ((IMAGE_PROCESSOR_MAPPING, family.image_processor), (VIDEO_PROCESSOR_MAPPING, family.video_processor))
    for mapping, preprocessor in pixels:
        if preprocessor:
            mapping.register(config, dict.fromkeys(("torchvision", "pil"), preprocessor), exist_ok=True)

    if family.tokenizers:
        # A row here overrides the class that a saved tokenizer names.
        TOKENIZER_MAPPING_NAMES.pop(config.model_type, None)
    for tokenizer in family.tokenizers:
        # Registered for the model's config, a tokenizer would lose to the repository's code.
        placeholder = type(f"{tokenizer.__name__}Config", (PreTrainedConfig,), {"__module__": __name__})
        AutoTokenizer.register(placeholder, tokenizer, exist_ok=True)
