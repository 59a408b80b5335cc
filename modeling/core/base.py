"""The base of every model class: checkpoint names, and the names of the media inputs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from ...configs.base import MultimodalConfig
from ...utils.errors import InputError
from ..layers.names import in_memory_form
from .integrity import IntegrityMixin


class MultimodalPreTrainedModel(IntegrityMixin, PreTrainedModel):
    """What backbones and the classes with a head share."""

    config_class: type[MultimodalConfig]
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _can_compile_fullgraph = True
    _skip_keys_device_placement = ["cache"]

    # (pattern on disk, name in memory), applied in order on loading and in reverse on saving. The class with the
    # head brings each name under the backbone; the backbone then renames within itself.
    checkpoint_names: ClassVar[tuple[tuple[str, str], ...]] = ()
    # What joins tensors after the renamings, for a decoder that brings no such rules itself.
    checkpoint_converters: ClassVar[tuple[WeightConverter, ...]] = ()
    # Patterns for linear layers that bitsandbytes must leave alone, whatever a user's skip list says.
    never_quantized: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # transformers looks mappings up by class name, so a subclass would inherit none.
        renamings = [WeightRenaming(on_disk, in_memory) for on_disk, in_memory in cls.checkpoint_names]
        if renamings:
            mapping: list[WeightRenaming | WeightConverter] = [*renamings, *cls.checkpoint_converters]
            register_checkpoint_conversion_mapping(cls.__name__, mapping, overwrite=True)

    @classmethod
    def from_pretrained(cls, *args: Any, config: PreTrainedConfig | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        config = cls.config_class.from_stock(config, kwargs)
        # On a GPU, transformers would download kernels even for a local folder, and fail without the hub.
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        loaded = super().from_pretrained(*args, config=config, **kwargs)
        for module in (loaded[0] if isinstance(loaded, tuple) else loaded).modules():
            # With AVX512-bf16, bitsandbytes would repack the weights on first use, which breaks saving and training.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return loaded

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """This also takes a checkpoint's names. `Trainer` resumes with those, and would otherwise restore nothing."""
        return super().load_state_dict(in_memory_form(self, state_dict), *args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        raise InputError(
            "`nn.DataParallel`, which `Trainer` uses when one process sees several GPUs, would cut media apart from "
            "its examples. Start a process for each GPU with `torchrun --nproc-per-node gpu SCRIPT`, or load the model "
            'with `device_map="auto"`, or show one GPU with CUDA_VISIBLE_DEVICES=0.'
        )

    @property
    def device(self) -> torch.device:
        """The device for the inputs. If the first weights are offloaded, it is the device on which they run."""
        device = super().device
        if device.type != "meta":
            return device
        places = (getattr(getattr(module, "_hf_hook", None), "execution_device", None) for module in self.modules())
        return next((torch.device(place) for place in places if place is not None), device)


def with_keywords(forward: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """`forward`, with `names` added to its signature. `Trainer` drops the columns that it does not find there."""

    @functools.wraps(forward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    signature = inspect.signature(forward)
    *named, var_keyword = signature.parameters.values()
    new = [name for name in names if name not in signature.parameters]
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in new]
    wrapper.__dict__["__signature__"] = signature.replace(parameters=[*named, *added, var_keyword])
    return wrapper
