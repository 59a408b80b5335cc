"""Multimodal model families as ordinary transformers models. Importing this registers them with the Auto classes.

The names in `__all__` are the public interface. The subpackages are private.
"""

from . import _registry
from ._chat import Chat
from ._parts import from_parts
from .configs.errors import InputError
from .hub_upload.export import export
from .processors.limits import limits
from .processors.media.audio import load_audio
from .processors.media.image import load_image
from .processors.media.video import load_video
from .training.collator import ChatCollator
from .training.dataset import read_dataset
from .training.lora import lora_config

__all__ = [
    "Chat",
    "ChatCollator",
    "InputError",
    "export",
    "from_parts",
    "limits",
    "load_audio",
    "load_image",
    "load_video",
    "lora_config",
    "read_dataset",
]

for _family in _registry.FAMILIES:
    _registry.register(_family)
