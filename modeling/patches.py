"""Every change to transformers that goes beyond its `register` functions, each with its reason."""

from os import PathLike

from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from .quantization.quantizers import FamilyQuantizer4Bit, FamilyQuantizer8Bit

_FROM_JSON_FILE = vars(PreTrainedConfig)["from_json_file"].__func__
_WITH_ROPE_SCALING: dict[str, type[PreTrainedConfig]] = {}  # By model type.


def use_family_quantizers() -> None:
    """A model cannot choose its quantizer, and `register_quantizer` refuses a name that is taken.

    transformers' own quantizers leave fused experts in full precision, and trust a checkpoint's skip list. Ours are
    subclasses that hand every other model on to them.
    """
    AUTO_QUANTIZER_MAPPING.update(bitsandbytes_4bit=FamilyQuantizer4Bit, bitsandbytes_8bit=FamilyQuantizer8Bit)


def list_as_causal_lm(model_type: str, class_name: str) -> None:
    """With label smoothing, `Trainer` shifts the labels only for the classes in this table, which `register` skips."""
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[f"polyvlm/{model_type}"] = class_name  # No lookup by model type finds this key.


def list_as_multimodal_lm(model_type: str, class_name: str) -> None:
    """`transformers serve` passes media only to the classes in this table, which `register` skips."""
    if model_type not in CONFIG_MAPPING_NAMES:
        MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[model_type] = class_name


def unlist_stock_processor(model_type: str) -> None:
    """`AutoProcessor` searches this table before the registered classes."""
    PROCESSOR_MAPPING_NAMES.pop(model_type, None)


def unlist_stock_tokenizer(model_type: str) -> None:
    """A row in this table overrides the class that a saved tokenizer names."""
    TOKENIZER_MAPPING_NAMES.pop(model_type, None)


def let_trainer_read(config: PreTrainedConfig) -> None:
    """Let `Trainer` resume a model whose config.json has `rope_scaling` at its top level.

    `Trainer` reads that file with `PreTrainedConfig.from_json_file`, and the base class fails on it. The official
    layout of MiniCPM-V 4.0 and DeepSeek-V4 has the key there. Only building such a model wraps the function.
    """
    if hasattr(config, "rope_parameters") and config.to_diff_dict().get("rope_scaling"):
        _WITH_ROPE_SCALING[config.model_type] = type(config)
        PreTrainedConfig.from_json_file = classmethod(_from_json_file)  # type: ignore[assignment, method-assign]


def _from_json_file(cls: type[PreTrainedConfig], json_file: str | PathLike[str]) -> PreTrainedConfig:
    content = cls._dict_from_json_file(json_file) if cls is PreTrainedConfig else {}
    if content.get("rope_scaling") and content.get("model_type") in _WITH_ROPE_SCALING:
        return _WITH_ROPE_SCALING[content["model_type"]].from_dict(content)
    return _FROM_JSON_FILE(cls, json_file)
