"""The public names. Importing them registers the families."""

from .data.dataset import read_dataset
from .evaluation.metrics import evaluate
from .hub_upload.export import export
from .inference.chat import Chat
from .inference.predict import predict
from .loading.load import load
from .loading.parts import from_parts
from .processors.core.limits import limits
from .processors.media.audio import load_audio
from .processors.media.document import load_document
from .processors.media.image import load_image
from .processors.media.video import load_video
from .training.collator import ChatCollator
from .training.lora import lora_config
from .utils.errors import InputError

__all__ = [
    "Chat",
    "ChatCollator",
    "InputError",
    "evaluate",
    "export",
    "from_parts",
    "limits",
    "load",
    "load_audio",
    "load_document",
    "load_image",
    "load_video",
    "lora_config",
    "predict",
    "read_dataset",
]
