"""Where `generate` takes up what `polyvlm.load(compile=True)` has given a model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import CompileConfig, GenerationConfig

from ...utils.checkpoint_files import without_nones
from ..core.causal_lm import MultimodalForCausalLM
from .switches import RECORDING_HOOKS, has_user_hooks


class CompiledDecoding(MultimodalForCausalLM):
    # Builds what replaces the model in the decoding steps of one call of `generate`.
    compiled_steps: Callable[[MultimodalForCausalLM], Callable[..., Any]] | None = None
    # Or else the arguments with which transformers compiles those steps.
    compile_options: Mapping[str, Any] = {}

    def generate(self, inputs: torch.Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        # Code from `torch.compile` would ignore a hook that was added after its first call.
        if (
            self.compile_options
            and _takes_static_cache(kwargs, self.generation_config, *args[:1])
            and not has_user_hooks([self], but=RECORDING_HOOKS)
        ):
            kwargs = {**self.compile_options, **without_nones(kwargs)}
        return super().generate(inputs, *args, **kwargs)

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        if self.compiled_steps and generation_config.compile_config is None:
            return not generation_config.disable_compile
        return super()._valid_auto_compile_criteria(model_kwargs, generation_config)  # type: ignore[misc]

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        """A call whose cache lacks only the last token begins with a decoding step. So a pause changes no logit."""
        input_ids, settings, inputs, *_ = args
        is_step = inputs.get("cache") is not None and 0 < inputs["cache"].get_seq_length() == input_ids.shape[1] - 1
        is_plain = (
            settings.compile_config or settings.disable_compile or settings.is_assistant or settings.num_beams > 1
        )
        if not self.compiled_steps or not is_step or is_plain:
            return super()._prefill(*args, **kwargs)
        step = self.prepare_inputs_for_generation(input_ids, next_sequence_length=1, is_first_iteration=True, **inputs)
        return self.compiled_steps(self)(**step, return_dict=True)

    def get_compiled_call(self, compile_config: CompileConfig | None = None) -> Callable[..., Any]:
        if self.compiled_steps and compile_config is None:
            return self.compiled_steps(self)
        return super().get_compiled_call(compile_config)


def _takes_static_cache(kwargs: Mapping[str, Any], *configs: GenerationConfig | None) -> bool:
    """Whether the call leaves the cache to `generate`, and decodes one token at a time."""
    sources = [kwargs, *(vars(config) for config in (*configs, kwargs.get("generation_config")) if config)]
    caches = ("cache", "past_key_values", "cache_implementation")
    others = (*caches, "assistant_model", "prompt_lookup_num_tokens", "adapter_names")
    return not any(
        any(source.get(name) is not None for name in others)
        or source.get("disable_compile")
        or source.get("use_cache") is False
        or source.get("num_beams") not in (None, 1)
        for source in sources
    )
