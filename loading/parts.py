"""Joining a pretrained tower and a pretrained language model into a model of the MiniCPM-V family."""

from os import PathLike

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.siglip import SiglipModel, SiglipVisionModel

from ..configs.minicpm_v import PLACEHOLDER, MiniCPMVConfig
from ..modeling.minicpm_v.model import MiniCPMVForCausalLM
from ..modeling.optimizations.registry import apply_optimizations
from ..processors.minicpm_v.processor import MiniCPMVProcessor
from ..processors.minicpm_v.slicing import MiniCPMVImageProcessor
from ..utils.checkpoint_files import read_json
from ..utils.errors import InputError, require_integer

# The version whose decoder is of each type.
_VERSIONS = {"llama": 4.0, "qwen2": 2.6, "qwen3": 4.5}
# An image's vectors start this many times larger than the text's embeddings. At the same size, the first layers'
# outputs would swamp them, and training takes far longer to notice the image.
_FEATURE_SCALE = 100
_TOKENS = [PLACEHOLDER, *(f"<{slash}{name}>" for name in ("image", "slice", "image_id") for slash in ("", "/"))]


def from_parts(
    vision: str | PathLike[str],
    language: str | PathLike[str],
    *,
    query_num: int = 64,
    scale_resolution: int | None = None,
    max_slice_nums: int = 9,
    vision_layers: int | None = None,
    chat_template: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[MiniCPMVForCausalLM, MiniCPMVProcessor]:
    """Join a SigLIP tower and a chat model with a new resampler. The result must be trained before it can see.

    Args:
        vision: The hub id or folder of a SigLIP model.
        language: The hub id or folder of a Llama, Qwen2 or Qwen3 chat model.
        query_num: The tokens that each view of an image takes.
        scale_resolution: The side of a square with as many pixels as a view. The default is the tower's size.
        max_slice_nums: The most slices of an image.
        vision_layers: Keep only this number of the tower's first blocks.
        chat_template: A template to use instead of the language model's.
        dtype: The type of the weights.

    Returns:
        A model of the MiniCPM-V family, and its processor.

    Example:
        >>> model, processor = polyvlm.from_parts("google/siglip-base-patch16-224", "Qwen/Qwen3-0.6B")
    """
    require_integer("query_num", query_num)
    require_integer("max_slice_nums", max_slice_nums)
    vision_config, text_config = AutoConfig.from_pretrained(vision), AutoConfig.from_pretrained(language)
    if vision_config.model_type not in ("siglip", "siglip_vision_model"):
        raise InputError(f"`vision` is a {vision_config.model_type} model. Pass a SigLIP model.")
    if text_config.model_type not in _VERSIONS:
        raise InputError(f"`language` is a {text_config.model_type} model. Pass one of type {', '.join(_VERSIONS)}.")
    tokenizer = AutoTokenizer.from_pretrained(language, padding_side="left")
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    if tokenizer.chat_template is None:
        raise InputError("`language` has no chat template. Pass an instruction-tuned model, or a `chat_template`.")
    tokenizer.add_tokens(_TOKENS, special_tokens=True)

    if vision_config.model_type == "siglip":
        tower = SiglipModel.from_pretrained(vision, dtype=dtype, use_kernels=False).vision_model
    else:
        tower = SiglipVisionModel.from_pretrained(vision, dtype=dtype, use_kernels=False)
    if vision_layers is not None:
        require_integer("vision_layers", vision_layers)
        if vision_layers > tower.config.num_hidden_layers:
            raise InputError(f"`vision_layers` is {vision_layers}, but the tower has {tower.config.num_hidden_layers}.")
        tower.config.num_hidden_layers = vision_layers
    decoder = AutoModelForCausalLM.from_pretrained(language, dtype=dtype, use_kernels=False)
    _add_embeddings(decoder, len(tokenizer))

    scale_resolution = tower.config.image_size if scale_resolution is None else scale_resolution
    require_integer("scale_resolution", scale_resolution, least=tower.config.patch_size)
    config = MiniCPMVConfig(
        version=_VERSIONS[text_config.model_type],
        text_config=decoder.config,
        vision_config=tower.config,
        query_num=query_num,
        patch_size=tower.config.patch_size,
        drop_vision_last_layer=False,
        tie_word_embeddings=decoder.config.tie_word_embeddings,
    )
    statistics = read_json(vision, "preprocessor_config.json", {})
    images = MiniCPMVImageProcessor(
        image_feature_size=query_num,
        max_slice_nums=max_slice_nums,
        scale_resolution=scale_resolution,
        patch_size=config.patch_size,
        use_image_id=False,
        norm_mean=statistics.get("image_mean", (0.5, 0.5, 0.5)),
        norm_std=statistics.get("image_std", (0.5, 0.5, 0.5)),
    )
    return _assemble(config, tower, decoder, tokenizer), MiniCPMVProcessor(images, tokenizer, config.release.name)


@torch.no_grad()
def _add_embeddings(decoder: PreTrainedModel, size: int) -> None:
    """Give new tokens the mean embedding, which keeps the model from writing them."""
    known = decoder.config.vocab_size
    if size > known:
        decoder.resize_token_embeddings(size, mean_resizing=False)
        for layer in (decoder.get_input_embeddings(), decoder.get_output_embeddings()):
            table = layer.get_parameter("weight")
            table[known:] = table[:known].mean(0)


@torch.no_grad()
def _assemble(
    config: MiniCPMVConfig, tower: PreTrainedModel, decoder: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> MiniCPMVForCausalLM:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=decoder.dtype)
    backbone = model.base_model
    backbone.model, model.lm_head = decoder.base_model, decoder.lm_head
    weights = {name.replace("encoder.layers", "encoder.blocks"): value for name, value in tower.state_dict().items()}
    backbone.vpm.load_state_dict({name: weights[name] for name in backbone.vpm.state_dict()}, assign=True)
    backbone.resampler.to_empty(device=decoder.device).apply(backbone._init_weights)
    # Larger query and key weights make each query start on patches of its own, and not on the mean of all.
    for weight in backbone.resampler.attn.in_proj_weight.chunk(3)[:2]:
        weight *= 2.5
    backbone.resampler.proj *= _FEATURE_SCALE * decoder.get_input_embeddings().get_parameter("weight").float().std()

    model.generation_config = decoder.generation_config
    added = tokenizer.get_added_vocab()
    backbone.set_token_ids({token: added[token] for token in backbone.tokens_to_look_up() if token in added})
    model.stop_at_end_of_turn()
    apply_optimizations(model)
    return model.eval()
