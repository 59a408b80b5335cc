"""The families. Importing this registers them with transformers' Auto classes."""

from os import PathLike
from typing import Any, NamedTuple

from transformers import IMAGE_PROCESSOR_MAPPING, VIDEO_PROCESSOR_MAPPING, PreTrainedConfig
from transformers.models import auto

from ..modeling import patches
from ..modeling.core.causal_lm import MultimodalForCausalLM
from ..modeling.deepseek_v4.model import DeepseekVisionForCausalLM
from ..modeling.extended import extend, extend_backbone
from ..modeling.intern_s1.model import InternS1ForCausalLM
from ..modeling.llava_onevision.model import OneVisionForCausalLM
from ..modeling.minicpm_v.model import MiniCPMOForCausalLM, MiniCPMVForCausalLM
from ..modeling.qwen2_5_omni.model import OmniForCausalLM, OmniThinkerForCausalLM
from ..modeling.smolvlm.model import Smol2ForCausalLM, SmolForCausalLM
from ..processors.core.family import FamilyProcessor
from ..processors.deepseek_v4.processor import DeepseekV4VisionProcessor
from ..processors.intern_s1.processor import InternS1Processor, InternS1VideoProcessor
from ..processors.intern_s1.tokenizer import InternS1Tokenizer
from ..processors.llava_onevision.processor import LlavaOnevisionProcessor
from ..processors.minicpm_v.processor import MiniCPMOProcessor, MiniCPMVProcessor
from ..processors.minicpm_v.slicing import MiniCPMVImageProcessor, MiniCPMVVideoProcessor
from ..processors.minicpm_v.tokenizer import LlamaTokenizerWrapper, MiniCPMOTokenizer, MiniCPMVTokenizer
from ..processors.qwen2_5_omni.processor import Qwen2_5OmniProcessor
from ..processors.smolvlm.processor import Idefics3Processor
from ..processors.smolvlm.version2 import SmolVLMProcessor
from ..utils.checkpoint_files import read_json
from .stock import keep_stock_models


class Family(NamedTuple):
    name: str
    model: type[MultimodalForCausalLM]
    processor: type[FamilyProcessor]
    tokenizers: tuple[type, ...] = ()  # Each named as in the checkpoints' files, without `Fast`.
    # Only where the checkpoints name remote code for them, which a pipeline would otherwise offer to run.
    image_processor: type | None = None
    video_processor: type | None = None
    auto_model_has_head: bool = False  # For model cards that generate with what `AutoModel` gives.

    def load_processor(self, checkpoint: str) -> FamilyProcessor:
        return (self.processor if self.processor.stock_class else auto.AutoProcessor).from_pretrained(checkpoint)


_MINICPM: dict[str, Any] = {
    "image_processor": MiniCPMVImageProcessor,
    "video_processor": MiniCPMVVideoProcessor,
    "auto_model_has_head": True,
}

FAMILIES = (
    Family("LLaVA-OneVision", OneVisionForCausalLM, LlavaOnevisionProcessor),
    Family("MiniCPM-V", MiniCPMVForCausalLM, MiniCPMVProcessor, (MiniCPMVTokenizer, LlamaTokenizerWrapper), **_MINICPM),
    Family("MiniCPM-o", MiniCPMOForCausalLM, MiniCPMOProcessor, (MiniCPMOTokenizer,), **_MINICPM),
    Family("Intern-S1", InternS1ForCausalLM, InternS1Processor, (InternS1Tokenizer,), None, InternS1VideoProcessor),
    Family("Qwen2.5-Omni", OmniForCausalLM, Qwen2_5OmniProcessor),
    Family("Qwen2.5-Omni", OmniThinkerForCausalLM, Qwen2_5OmniProcessor),
    Family("DeepSeek-V4-Flash-Vision", DeepseekVisionForCausalLM, DeepseekV4VisionProcessor),
    Family("SmolVLM", SmolForCausalLM, Idefics3Processor),
    Family("SmolVLM2", Smol2ForCausalLM, SmolVLMProcessor),
)
CONFIGS = {family.model.config_class.model_type: family.model.config_class for family in FAMILIES}


def auto_processor(checkpoint: str | PathLike[str]) -> Any:
    """What `AutoProcessor` gives without remote code, but a family's own class in the place of its `stock_class`.

    That may need packages that ours does not, as SmolVLM2's needs `num2words`.
    """
    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    names = {read_json(checkpoint, file, {}).get("processor_class") for file in files}
    model_type = read_json(checkpoint, "config.json", {}).get("model_type")
    for processor in (family.processor for family in FAMILIES if family.processor.stock_class):
        if processor.__name__ in names or processor.config_class.model_type == model_type:
            return processor.from_pretrained(checkpoint, trust_remote_code=False)
    return auto.AutoProcessor.from_pretrained(checkpoint, trust_remote_code=False)


def _register(family: Family) -> None:
    config, model = family.model.config_class, extend(family.model)
    patches.list_as_causal_lm(config.model_type, model.__name__)
    if config.stock_class:  # The other Auto classes keep giving transformers' own classes.
        for served in (config, config.stock_class):
            auto.AutoModelForCausalLM.register(served, model, exist_ok=True)
        return

    auto.AutoConfig.register(config.model_type, config, exist_ok=True)
    headless = model if family.auto_model_has_head else extend_backbone(model.backbone_class)
    auto.AutoModel.register(config, headless, exist_ok=True)
    for auto_class in (auto.AutoModelForCausalLM, auto.AutoModelForImageTextToText, auto.AutoModelForMultimodalLM):
        auto_class.register(config, model, exist_ok=True)
    keep_stock_models(config)
    patches.list_as_multimodal_lm(config.model_type, model.__name__)

    auto.AutoProcessor.register(config, family.processor, exist_ok=True)
    patches.unlist_stock_processor(config.model_type)

    pixels = ((IMAGE_PROCESSOR_MAPPING, family.image_processor), (VIDEO_PROCESSOR_MAPPING, family.video_processor))
    for mapping, preprocessor in pixels:
        if preprocessor:
            mapping.register(config, dict.fromkeys(("torchvision", "pil"), preprocessor), exist_ok=True)  # type: ignore[arg-type]

    if family.tokenizers:
        patches.unlist_stock_tokenizer(config.model_type)
    for tokenizer in family.tokenizers:
        # Registered for the model's config, a tokenizer would lose to the repository's code.
        placeholder = type(f"{tokenizer.__name__}Config", (PreTrainedConfig,), {"__module__": __name__})
        auto.AutoTokenizer.register(placeholder, tokenizer, exist_ok=True)


for _family in FAMILIES:
    _register(_family)
patches.use_family_quantizers()
