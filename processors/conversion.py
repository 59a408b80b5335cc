"""From any processor that a user passes to one of polyvlm's."""

import inspect

from transformers import ProcessorMixin

from .core.family import FamilyProcessor
from .core.processor import MultimodalProcessor
from .core.task import Task
from .stock.processor import StockProcessor


def as_multimodal(processor: ProcessorMixin) -> MultimodalProcessor:
    """`processor` as one of polyvlm's, with the task of the checkpoint that it was loaded from.

    transformers' class for one of polyvlm's families, as for SmolVLM, is rebuilt from its parts. Any other is wrapped.
    """
    if isinstance(processor, MultimodalProcessor):
        return processor
    checkpoint = getattr(getattr(processor, "tokenizer", None), "name_or_path", "")
    families = FamilyProcessor.__subclasses__()
    for family in [*families, *(version for first in families for version in first.__subclasses__())]:
        if type(processor) is family.stock_class:
            names = list(inspect.signature(family.__init__).parameters)[1:]
            converted = family(**{name: getattr(processor, name) for name in names})
            if checkpoint:
                converted.task = Task.from_pretrained(checkpoint)
            return converted
    return StockProcessor.from_stock(processor, checkpoint)
