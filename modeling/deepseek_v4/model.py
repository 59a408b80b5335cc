"""DeepSeek-V4-Flash-Vision: a ViT and an aligner that fill blocks of ids beyond the decoder's vocabulary."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers import initialization as init
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ...configs.base import TOKEN_TYPES
from ...configs.deepseek_v4 import IMAGE_MARKER, DeepseekV4VisionConfig
from ...utils.errors import InputError
from ..core.backbone import MultimodalModel
from ..core.causal_lm import MultimodalForCausalLM
from ..core.prompts import IGNORE
from ..core.spans import encoder_output, require_layout
from ..layers.packing import AttentionMask, example_lengths, is_packed, unpack
from .attention import AttentionWithSinks
from .decoder import FLOAT32_WEIGHTS, NO_VIRTUAL_TOKENS, DeepseekDecoder
from .vision import DeepseekAligner, DeepseekMarkers, DeepseekTower

# The beginnings of names within a layer or a block, on disk and in memory. Later lines see the result of earlier ones.
_COMPRESSOR_NAMES = {"wkv.": "kv_proj.", "wgate.": "gate_proj.", "norm.": "kv_norm.", "ape": "position_bias"}
_LAYER_NAMES = {
    "attn_norm.": "input_layernorm.",
    "ffn_norm.": "post_attention_layernorm.",
    **{f"hc_{where}_{name}": f"{where}_hc.{name}" for where in ("attn", "ffn") for name in ("fn", "base", "scale")},
    "attn.attn_sink": "attn.sinks",
    "attn.wq_a.": "attn.q_a_proj.",
    "attn.q_norm.": "attn.q_a_norm.",
    "attn.wq_b.": "attn.q_b_proj.",
    "attn.wkv.": "attn.kv_proj.",
    "attn.wo_a.": "attn.o_a_proj.",
    "attn.wo_b.": "attn.o_b_proj.",
    "attn.indexer.wq_b.": "attn.compressor.indexer.q_b_proj.",
    "attn.indexer.weights_proj.": "attn.compressor.indexer.scorer.weights_proj.",
    **{
        f"attn.{on_disk}.{old}": f"attn.{in_memory}.{new}"
        for on_disk, in_memory in (("compressor", "compressor"), ("indexer.compressor", "compressor.indexer"))
        for old, new in _COMPRESSOR_NAMES.items()
    },
    "ffn.gate.bias": "ffn.gate.e_score_correction_bias",
    "ffn.shared_experts.w1.": "ffn.shared_experts.gate_proj.",
    "ffn.shared_experts.w2.": "ffn.shared_experts.down_proj.",
    "ffn.shared_experts.w3.": "ffn.shared_experts.up_proj.",
    "attn.": "self_attn.",
    "ffn.": "mlp.",
}
_BLOCK_NAMES = {
    "norm1.": "layer_norm1.",
    "norm2.": "layer_norm2.",
    "attn.wqkv.": "self_attn.qkv_proj.",
    "attn.wo.": "self_attn.out_proj.",
}
_TOP_NAMES = {
    "layers.": "language_model.layers.",
    "embed.": "language_model.embed_tokens.",
    "norm.": "language_model.norm.",
    **{f"hc_head_{name}": f"language_model.hc_head.hc_{name}" for name in ("fn", "base", "scale")},
    **{f"image_{name}": f"image_markers.{name}" for name in ("start", "pad", "newline", "end")},
}


def _renamings(names: dict[str, str], old_place: str = "", new_place: str = "") -> list[tuple[str, str]]:
    return [(f"^{old_place}" + old.replace(".", r"\."), f"^{new_place}{new}") for old, new in names.items()]


class DeepseekPrecision(AttentionWithSinks):
    """Which weights keep their precision, under FP8 and in a half-precision model."""

    # The FP8 quantizer leaves these alone. The checkpoint stores them in bfloat16, without scales.
    _keep_in_fp32_modules: set[str] | list[str] | None = [r"(model\.)?(vision|aligner)"]

    def _get_dtype_plan(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """Under float16, transformers would also keep the FP8 exceptions in float32, which their inputs are not."""
        return dict.fromkeys(FLOAT32_WEIGHTS, torch.float32) if dtype.itemsize < 4 else {}


class DeepseekVisionModel(DeepseekPrecision, MultimodalModel):
    config_class = DeepseekV4VisionConfig
    checkpoint_names = (
        *_renamings(_LAYER_NAMES, r"layers\.(\d+)\.", r"layers.\1."),
        *_renamings(_BLOCK_NAMES, r"vision\.blocks\.(\d+)\.", r"vision.blocks.\1."),
        *_renamings(_TOP_NAMES),
    )
    checkpoint_converters = (
        WeightConverter(
            [r"\.experts.*.w1.weight", r"\.experts.*.w3.weight"],
            r"\.experts.gate_up_proj",
            [MergeModulelist(), Concatenate(dim=1)],
        ),
        WeightConverter(r"\.experts.*.w2.weight", r"\.experts.down_proj", [MergeModulelist()]),
    )
    _keys_to_ignore_on_load_unexpected = [r"^head\."]
    never_quantized = ("compressor",)  # The authors' own quantization spares it too, but for the indexer's queries.
    layout_inputs = {"image": ("image_grid_hw", "image_lead_pads")}
    parts = {"language": ("language_model",), "vision": ("vision",), "connector": ("aligner", "image_markers")}
    stop_tokens = ("<\uff5cend\u2581of\u2581sentence\uff5c>",)

    def __init__(self, config: DeepseekV4VisionConfig) -> None:
        super().__init__(config)
        self.language_model = DeepseekDecoder(config)
        if config.loaded_modalities:
            self.vision = DeepseekTower(config)
            self.aligner = DeepseekAligner(config)
            self.image_markers = DeepseekMarkers(config.hidden_size)
        self.post_init()

    def init_parallel_plans(self) -> None:
        """The config's plans name the decoder's modules. The config is shared, so they would be added here too."""
        super().init_parallel_plans()
        for plan in (vars(self)[f"_{kind}_plan"] for kind in ("tp", "ep", "pp", "fsdp")):
            for name in [name for name in plan if not hasattr(self, name.partition(".")[0])]:
                del plan[name]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, DeepseekMarkers):
            for vector in module.parameters():
                init.normal_(vector, std=self.config.initializer_range)

    def dummy_media(self, modality: str) -> dict[str, torch.Tensor]:
        patch = torch.zeros(1, 3 * self.config.vision_patch_size**2)
        return {"pixel_values": patch, "image_grid_hw": torch.tensor([[1, 1]]), "image_lead_pads": torch.tensor([0])}

    def tokens_to_look_up(self) -> tuple[str, ...]:
        return (*self.stop_tokens, IMAGE_MARKER)

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: torch.Tensor,
        image_grid_hw: torch.Tensor | None = None,
        image_lead_pads: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """One block (tokens, width) per image, with its markers and pads, in `pooler_output`.

        `pixel_values` is all images' patches (patches, 3 * size * size). `image_grid_hw` has each image's rows and
        columns of patches, and `image_lead_pads` the pads that its place in the prompt calls for.
        """
        self.require_encoder("image")
        grids, leads = ([] if layout is None else layout.tolist() for layout in (image_grid_hw, image_lead_pads))
        shape = (sum(rows * columns for rows, columns in grids), 3 * self.config.vision_patch_size**2)
        require_layout(pixel_values.shape == shape and len(leads) == len(grids), "image")
        output = self.run_tower("image", pixel_values, grids, options=kwargs)
        blocks = self.image_markers(self.aligner(output.last_hidden_state, grids), leads)
        return encoder_output(blocks, output)

    def placeholder_ids(self) -> dict[str, int]:
        return {}

    def find_spans(self, input_ids: torch.Tensor, modalities: Collection[str]) -> torch.Tensor:
        return (input_ids >= self.config.vocab_size) * TOKEN_TYPES["image"]

    def get_token_types(
        self, tokens: torch.Tensor, token_types: torch.Tensor | None, modalities: Collection[str]
    ) -> torch.Tensor:
        _require_ids(tokens if tokens.ndim == 2 else None)
        token_types = super().get_token_types(tokens, token_types, modalities)
        stray = (token_types.to(tokens.device) != self.find_spans(tokens, modalities)).any(-1)
        if stray.any():
            raise InputError(
                f"sequence {int(stray.nonzero()[0])}: `mm_token_type_ids` puts image features where `input_ids` has "
                "no placeholders, or the reverse. Pass both as this checkpoint's processor made them."
            )
        return token_types

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        return super().embed(input_ids.masked_fill(input_ids >= self.config.vocab_size, 0))

    def decode(
        self, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor, has_media: bool, **kwargs: Any
    ) -> Any:
        ids, positions = _require_ids(input_ids), kwargs.pop("position_ids")
        mask, cache = kwargs["attention_mask"], kwargs["cache"]
        kwargs["has_images"] = has_media and ids.shape[1] > 1
        may_be_packed = positions is not None and mask is None and cache is None and ids.shape[1] > 1
        if not may_be_packed or not is_packed(positions, mask, cache):
            return self.language_model(ids, inputs_embeds, **kwargs)

        # Packed examples run as padded sequences, since the compressor would pool across their borders.
        lengths = example_lengths(positions.expand_as(ids))
        if lengths is None:
            raise InputError("packed examples' `position_ids` must each count up from 0. Use `ChatCollator`.")
        real = unpack(torch.ones_like(ids, dtype=torch.bool), lengths)
        kwargs["attention_mask"] = real
        outputs = self.language_model(unpack(ids, lengths), unpack(inputs_embeds, lengths), **kwargs)

        def repack(states: torch.Tensor) -> torch.Tensor:
            return states[real.to(states.device)].unflatten(0, ids.shape)

        outputs.last_hidden_state = repack(outputs.last_hidden_state)
        if outputs.hidden_states:
            outputs.hidden_states = tuple(state if state is None else repack(state) for state in outputs.hidden_states)
        if outputs.router_logits:
            outputs.router_logits = tuple(logits[real.flatten().to(logits.device)] for logits in outputs.router_logits)
        return outputs

    def lora_targets(self, part: str) -> list[nn.Module]:
        """Not the grouped projection, which is no plain matrix, nor the compressor.

        Its indexer never gets a gradient, and the rest of it gets none from prompts shorter than a group.
        """
        names = {module: name for name, module in self.language_model.named_modules()}
        unfit = (".o_a_proj", ".compressor.")
        return [module for module in super().lora_targets(part) if not any(x in names.get(module, "") for x in unfit)]


def _require_ids(input_ids: torch.Tensor | None) -> torch.Tensor:
    if input_ids is None:
        raise InputError(NO_VIRTUAL_TOKENS)
    return input_ids


class DeepseekVisionForCausalLM(DeepseekPrecision, MultimodalForCausalLM):
    config_class = DeepseekV4VisionConfig
    backbone_class = DeepseekVisionModel
    checkpoint_names = (
        (r"^head\.", "^lm_head."),
        *_renamings({name: name for name in (*_TOP_NAMES, "vision.", "aligner.")}, new_place="model."),
    )
    adapter_names = ((r"^model\.layers\.", "model.language_model.layers."),)

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if new_num_tokens not in (None, self.config.vocab_size) or any(args[:1]) or kwargs.get("pad_to_multiple_of"):
            raise InputError(
                "DeepSeek-V4's vocabulary cannot be resized: a fixed table names each id's experts, and the ids of "
                "images follow the last. Give one of the tokenizer's spare placeholder tokens a meaning instead."
            )
        return self.get_input_embeddings()

    def stand_in_id(self) -> int:
        return self.base_model.token_ids.get(IMAGE_MARKER, 0)

    def causal_loss(self, hidden: torch.Tensor, targets: torch.Tensor, *args: Any) -> torch.Tensor:
        return super().causal_loss(hidden, targets.masked_fill(targets >= self.config.vocab_size, IGNORE), *args)

    def create_masks_for_generate(
        self, inputs_embeds: torch.Tensor, attention_mask: AttentionMask, cache: Cache, **_: Any
    ) -> Any:
        """Under a static cache `generate` builds the masks, but knows no spans. The prompt's is left to the decoder."""
        if inputs_embeds.shape[1] > 1:
            return attention_mask
        return self.base_model.get_decoder().masks(inputs_embeds, attention_mask, cache)
