"""The base config: which modalities are loaded, and a `config.json` that stays in the official form."""

from copy import deepcopy
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from ..utils.checkpoint_files import read_json
from ..utils.errors import InputError

# The values of `mm_token_type_ids`. Text is 0.
TOKEN_TYPES = {"image": 1, "video": 2, "audio": 3}
# The keys under which a record or a message lists its media, with the modality of each.
MEDIA_KEYS = {key: modality for modality in TOKEN_TYPES for key in (modality, f"{modality}s")}
UNSET: Any = None  # The default of a sub-config, which `__post_init__` always replaces.


def count_name(modality: str) -> str:
    """The name of the model input that says how many items of `modality` each sequence owns."""
    return f"batch_num_{modality}s"


class MultimodalConfig(PreTrainedConfig):
    """What every family's config shares.

    `modalities` limits the encoders that a model allocates; None means all that the checkpoint has.
    """

    official_architecture: ClassVar[str]
    # For a family that leaves `AutoConfig` to transformers: the class that it gives.
    stock_class: ClassVar[type[PreTrainedConfig] | None] = None
    # For a family whose files have no `image_token_id`, which TRL reads: the token that loading looks up for it.
    image_token: ClassVar[str | None] = None
    keys_to_ignore_at_inference = ["cache", "aux_loss", "router_logits", *(f"{name}_outputs" for name in TOKEN_TYPES)]

    modalities: tuple[str, ...] | list[str] | None = None

    @property
    def supported_modalities(self) -> tuple[str, ...]:
        """The media that this checkpoint was built for."""
        raise NotImplementedError

    @property
    def loaded_modalities(self) -> tuple[str, ...]:
        """The media that a model with this config can encode."""
        if self.modalities is None:
            return self.supported_modalities
        names = {self.modalities} if isinstance(self.modalities, str) else set(self.modalities)
        if unknown := names - {"text", *self.supported_modalities}:
            raise InputError(
                f"`modalities` names {sorted(unknown)}, which this model does not take. "
                f"Choose from {self.supported_modalities}, or pass () for text only."
            )
        return tuple(modality for modality in self.supported_modalities if modality in names)

    @property
    def vocab_size(self) -> int:
        """The decoder's. PEFT reads it here, and saves the embeddings with an adapter only if it sees it change."""
        text = self.get_text_config()
        return vars(self).get("vocab_size", 0) if text is self else text.vocab_size

    @vocab_size.setter
    def vocab_size(self, value: int) -> None:
        vars(self)["vocab_size"] = value

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Overrides go through the constructor, so that values derived from them follow.
        overridden = [key for key in kwargs if key in config_dict and not key.endswith("dtype")]
        overrides = {key: kwargs.pop(key) for key in overridden if not isinstance(kwargs[key], dict)}
        result = super().from_dict(deepcopy(config_dict) | overrides, **kwargs)
        config = result[0] if isinstance(result, tuple) else result
        config._as_read = deepcopy(config_dict)
        return result

    @classmethod
    def from_stock(cls, config: PreTrainedConfig | None, options: dict[str, Any] | None = None) -> Any:
        """Convert a `config` of the `stock_class` to this class. With hub `options`, reread its file for saving."""
        if config is None or type(config) is not cls.stock_class:
            return config
        converted = cls.__new__(cls)
        vars(converted).update(vars(config))
        if options is not None and config.name_or_path:
            converted._as_read = read_json(config.name_or_path, "config.json", options) or None
        return converted

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values.pop("_as_read", None)
        if self.image_token:
            values.pop("image_token_id", None)
        if self.modalities is None:
            values.pop("modalities", None)
        return values | {"architectures": [self.official_architecture]}

    def to_diff_dict(self) -> dict[str, Any]:
        """What `save_pretrained` writes: the file as it was read, with whatever has changed since."""
        as_read = self.__dict__.get("_as_read")
        if as_read is None:
            values = _official_spelling(super().to_diff_dict())
        else:
            unchanged = type(self)(**deepcopy(as_read)).to_dict()
            values = _apply_changes(*map(_official_spelling, (as_read, unchanged, self.to_dict())))
        values.pop("_name_or_path", None)
        values.pop("_commit_hash", None)
        architectures = (as_read or {}).get("architectures") or [self.official_architecture]
        return values | {"architectures": architectures, "model_type": self.model_type}


def _official_spelling(values: dict[str, Any]) -> dict[str, Any]:
    """Use the keys of transformers 4, which the checkpoints have. Older readers silently ignore the new ones."""
    values = {key: _official_spelling(value) if _is_config(key, value) else value for key, value in values.items()}
    if "dtype" in values:
        values["torch_dtype"] = values.pop("dtype")
    if "rope_theta" in (values.get("rope_parameters") or {}):
        rope = dict(values.pop("rope_parameters"))
        values["rope_theta"] = rope.pop("rope_theta")
        values["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    return values


def _is_config(key: str, value: object) -> bool:
    return isinstance(value, dict) and key.endswith("_config") and key != "quantization_config"


def _apply_changes(file: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """`file` with the differences between `before` and `after`."""
    result = {key: value for key, value in file.items() if key in after or key not in before}
    for key, value in after.items():
        if _is_config(key, value) and _is_config(key, file.get(key)):
            result[key] = _apply_changes(file[key], before[key], value)
            if file[key].get("torch_dtype") is None:  # Loading copies the model's dtype into every sub-config.
                result[key].pop("torch_dtype", None)
                result[key] |= {"torch_dtype": None} if "torch_dtype" in file[key] else {}
        elif key not in before or before[key] != value:
            result[key] = value
    return result
