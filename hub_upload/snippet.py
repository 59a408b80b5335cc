"""The program in the model card, which asks the model as it was trained."""

from collections.abc import Collection
from typing import Literal

from ..processors.core.options import AUDIO_FLAGS, VIDEO_OPTIONS
from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import Task
from ..processors.stock.processor import StockProcessor
from .engines import as_arguments, stock_keywords
from .flatten import PACKAGE
from .manifest import Manifest
from .source import SourceModel

# An export loads with its bundled code, with polyvlm, or with transformers' own classes.
Layout = Literal["bundled", "base", "stock", "gguf"]

_SUFFIXES = {"image": "jpg", "video": "mp4", "audio": "wav", "document": "pdf"}
_LOAD_BUNDLED = """from transformers import AutoModelForCausalLM, AutoProcessor

name = {name}
model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(name, trust_remote_code=True)
"""
_LOAD_BASE = f"""import {PACKAGE}

name = {{name}}
model, processor = {PACKAGE}.load(name)
"""
_LOAD_STOCK = """from transformers import AutoModelForImageTextToText, AutoProcessor

name = {name}
model = AutoModelForImageTextToText.from_pretrained(name)
processor = AutoProcessor.from_pretrained(name)
"""
_LOAD = {"bundled": _LOAD_BUNDLED, "base": _LOAD_BASE, "stock": _LOAD_STOCK}
_ASK = """
content = [
{content}]
messages = [
{messages}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"{keywords}
).to({place})
output = model.generate(**inputs, do_sample=False, max_new_tokens=256)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def example_media(source: SourceModel, task: Task, modalities: Collection[str]) -> list[str]:
    """The modalities of the media in one of the examples that `source` was trained on, as far as that is known."""
    origin = source.record or Manifest.find(source.files.folder)
    if origin and origin.media is not None:
        return [modality for modality in origin.media if modality in _SUFFIXES]
    has_video_option = any(map(task.processor_kwargs.get, (*VIDEO_OPTIONS, *AUDIO_FLAGS[1:])))
    preferred = ("video", "image") if has_video_option else ("image", "audio", "video")
    return [modality for modality in preferred if modality in modalities][:1]


def snippet(name: str, layout: Layout, processor: MultimodalProcessor, media: list[str]) -> str:
    is_stock, task, parts = layout == "stock", processor.task, []
    keywords = stock_keywords(processor, media) if isinstance(processor, StockProcessor) else {}
    if is_stock:  # transformers reads no documents. The model was given each page as an image.
        media = ["image" if modality == "document" else modality for modality in media]
    for number, modality in enumerate(media, 1):
        stem = f"{modality}{number}" if media.count(modality) > 1 else modality
        parts.append(f'{{"type": "{modality}", "path": "{stem}.{_SUFFIXES[modality]}"}}')
    # Without a prompt, each example had a question of its own. Those are the user's data, and are not published.
    question = task.prompt or "\n".join(filter(None, [task.prompt_prefix, "What is this?" if media else "Hello!"]))
    parts.append(f'{{"type": "text", "text": {_literal(question)}}}')
    messages = ['{"role": "user", "content": content}']
    if task.system:
        system = _literal(task.system)
        if is_stock and not isinstance(processor.system_content(task.system), str):
            system = f'[{{"type": "text", "text": {system}}}]'
        messages.insert(0, f'{{"role": "system", "content": {system}}}')
    return _LOAD[layout].format(name=_literal(name)) + _ASK.format(
        content=_list_entries(parts),
        messages=_list_entries(messages),
        keywords=f",\n    {as_arguments(keywords)}" if keywords else "",
        place="model.device, dtype=model.dtype" if is_stock else "model.device",
    )


def _list_entries(entries: list[str]) -> str:
    return "".join(f"    {entry},\n" for entry in entries)


def _literal(text: str) -> str:
    """`text` as a Python string on one line, with nothing that could end a Markdown code block."""
    literal = repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'
    return literal.replace("```", r"\x60\x60\x60")
