"""The model card."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..processors.core.processor import MultimodalProcessor
from ..processors.core.task import TASK_FILE
from .engines import Instruction
from .flatten import PACKAGE
from .model_files import CARD
from .privacy import is_hub_id, scrub, without_secrets
from .snippet import Layout, snippet
from .source import TRAINER_TAG, SourceModel, has_tag, read_card_data
from .training_facts import eval_results, training_results, training_settings
from .weights import WeightPlan

_LICENCE_KEYS = ("license", "license_name", "license_link")
_TRAINING_SECTION = re.compile(r"^## Training\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)
_MEDIA = {"image": "images", "video": "videos", "audio": "audio clips"}


@dataclass(frozen=True)
class Usage:
    """How the card says to use the model."""

    name: str  # What the snippet loads: the repository, or else the folder.
    layout: Layout
    processor: MultimodalProcessor
    modalities: list[str]  # Those that the model takes.
    media: list[str]  # The modalities of the media in the snippet.
    instructions: list[Instruction]  # For other programs.
    limits: Sequence[str] = ()  # For a GGUF, how it differs from its source.


def write_card(source: SourceModel, weights: WeightPlan, usage: Usage, rounding: float | None, out: Path) -> None:
    """`rounding` is the export's error as a share of the update, if the check measured it."""
    data = _metadata(source, weights, without_secrets(usage.name))
    bundled, is_gguf = usage.layout == "bundled", usage.layout == "gguf"
    if is_gguf:
        data.library_name, data.eval_results, data.model_name = "gguf", None, None  # The scores are the source's.
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# {_code(usage.name)}",
        _summary(source, weights, usage.modalities, data.base_model),
        "" if is_gguf else _usage(usage),
        _other_programs(usage),
        _training(source),
        _limits(source, [*usage.limits] if is_gguf else _weight_limits(weights, bundled, rounding)),
        _licence(data, bundled),
    ]
    ModelCard("\n\n".join(filter(None, sections)) + "\n").save(out / CARD)


def _metadata(source: SourceModel, weights: WeightPlan, name: str) -> ModelCardData:
    source_card = read_card_data(source.files.folder)
    base = read_card_data(source.base.folder) if source.base else {}
    if source.base:
        # If the base is a local export, name that export's base.
        parents = source.base.hub_id or (base.get("base_model") if has_tag(base, PACKAGE) else None)
    else:
        # A base that `Trainer` named in the card could not be fetched, so it may be a local path.
        parents = source.files.hub_id or (None if has_tag(source_card, TRAINER_TAG) else source_card.get("base_model"))
    parents = [name for name in (parents if isinstance(parents, list) else [parents]) if is_hub_id(name)]
    # The licence is the base's. The source's card is used only if no base is known.
    licensed = base if source.base else source_card
    licence = {key: _plain(scrub(licensed.get(key))) for key in _LICENCE_KEYS}
    relation = "quantized" if weights.quantization == "bitsandbytes" and not source.record else "finetune"
    scores = eval_results(source)
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="image-text-to-text",
        tags=[PACKAGE, weights.config.model_type],
        base_model=parents[0] if len(parents) == 1 else parents or None,
        base_model_relation=relation if parents else None,
        eval_results=scores or None,
        model_name=PurePath(name).name if scores else None,
        **{key: value for key, value in licence.items() if value},
    )


def _plain(value: object) -> Any:
    """A text or a list of texts, each on one line. Any other value gives None."""
    if isinstance(value, list):
        return [_plain(inner) for inner in value if isinstance(inner, str)]
    return " ".join(value.split()) if isinstance(value, str) else None


def _code(value: object) -> str:
    """`value` as a code span, in which Markdown and HTML mean nothing."""
    if isinstance(value, float):
        value = f"{value:.4g}"
    elif isinstance(value, list) and all(isinstance(inner, str) for inner in value):
        value = ", ".join(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in without_secrets(text)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _summary(source: SourceModel, weights: WeightPlan, modalities: list[str], parents: object) -> str:
    *others, last = ["text", *(_MEDIA[modality] for modality in modalities)]
    takes = f"{', '.join(others)} and {last}" if others else last
    text = f"This `{weights.config.model_type}` model takes {takes}, and answers in text."
    if source.is_adapter:
        return f"{text} It is {_code(parents) if parents else 'its base model'} with a LoRA adapter merged in."
    if source.files.hub_id and not source.base:
        return f"{text} It has the weights of {_code(parents)}, without further training."
    return f"{text} It was made from {_code(parents)}." if parents else text


def _usage(usage: Usage) -> str:
    if usage.layout == "bundled":
        needs = (
            f"The code is in this repository. It needs Python 3.11, torch, torchvision, Pillow and transformers 5 "
            f"(it was exported with {version('transformers')}). Video and audio files need `av`, PDFs `pypdfium2`, "
            "and a SentencePiece tokenizer `sentencepiece`."
        )
    elif usage.layout == "stock":
        needs = (
            f"It runs in transformers' own classes (it was exported with {version('transformers')}), which need "
            "`torchcodec` for video files and `librosa` for audio files."
        )
    else:
        needs = f"The files are laid out like the base model's, for the programs that serve that. With {PACKAGE}:"
    task = usage.processor.task
    program = snippet(without_secrets(usage.name), usage.layout, usage.processor, usage.media)
    paragraphs = ["## Use", needs, f"```python\n{program}\n```"]
    if task.prompt_prefix:
        paragraphs.append("Write your own question in the last line of the text, and keep what stands before it.")
    if options := scrub({name: value for name, value in task.processor_kwargs.items() if name != "chat_template"}):
        place = "its own files and the arguments above" if usage.layout == "stock" else f"`{TASK_FILE}`"
        paragraphs.append(f"The processor applies the options of the training, from {place}: {_code(options)}.")
    constraints = {
        "are one line of JSON with these fields in this order, each a text or null": task.fields,
        "follow this JSON schema": None if task.fields else task.schema,
        "are one of these choices": task.choices,
    }
    for kind, constraint in constraints.items():
        if constraint is not None:
            paragraphs += [
                f"Its replies {kind}. {PACKAGE} enforces that, also when it scores the model, and `generate` does not.",
                f"```json\n{json.dumps(constraint, indent=2, ensure_ascii=False)}\n```",
            ]
    return "\n\n".join(paragraphs)


def _other_programs(usage: Usage) -> str:
    if not usage.instructions:
        return ""
    paragraphs = ["## Use" if usage.layout == "gguf" else "## Other programs"]
    if usage.processor.task and usage.layout != "gguf":
        paragraphs.append(f"They do not read `{TASK_FILE}`, so send them the same messages as above.")
    for text, code in usage.instructions:
        paragraphs += [f"{text}:", "\n".join(f"    {line}" for line in code.splitlines())]
    return "\n\n".join(paragraphs)


def _training(source: SourceModel) -> str:
    lists = [
        f"{title}:\n\n" + "\n".join(f"- {_label(key)}: {_code(value)}" for key, value in scrub(facts).items())
        for title, facts in (("Settings", training_settings(source)), ("Results", training_results(source)))
        if facts
    ]
    if source.trained_quantized:
        lists.append(
            "The adapter was trained and scored on quantized weights, and is merged into the unquantized ones. "
            "This model's results may differ."
        )
    if lists:
        return "\n\n".join(["## Training", *lists])
    if not has_tag(read_card_data(source.files.folder), PACKAGE):
        return ""
    earlier = _TRAINING_SECTION.search((source.files.folder / CARD).read_text(encoding="utf-8"))
    return without_secrets(earlier[0]).strip() if earlier else ""


def _label(key: str) -> str:
    return re.sub(r"[\W_]+", " ", key).strip()


def _limits(source: SourceModel, others: list[str]) -> str:
    limits = ["It keeps the base model's limits and biases, and can describe things that are not there."]
    if source.is_adapter or source.record:
        limits.append("Fine-tuning may have weakened other skills. Any result above is on the training's own data.")
    return "## Limits\n\n" + "\n".join(f"- {limit}" for limit in [*limits, *others])


def _weight_limits(weights: WeightPlan, bundled: bool, rounding: float | None) -> list[str]:
    limits = []
    if bundled:
        limits.append("`trust_remote_code=True` runs this repository's Python files. Read them, and pin `revision`.")
    if weights.quantization:
        limits.append(f"The weights are quantized with {_code(weights.quantization)}.")
    elif weights.tensors.keys() - weights.slots.keys():
        limits.append("Parts that the code above does not load, such as speech output or draft stages, are unchanged.")
    if weights.dequantized:
        limits.append("The weights were restored from a quantized checkpoint, and keep its rounding errors.")
    if weights.rounded_to:
        effect = "" if rounding is None else f", which moves the logits by {rounding:.1%} of what training changed"
        limits.append(f"The weights were rounded to {weights.rounded_to} after any scoring{effect}.")
    elif weights.describe_size():
        limits.append("It loads in float32. In 16 bits it takes half the memory, but part of its tuning rounds away.")
    return limits


def _licence(data: ModelCardData, bundled: bool) -> str:
    if named := data.license_name or data.license:
        text = f"The weights are under the base model's licence, {_code(named)}."
    else:
        text = "No card of the base model was found that states a licence. Its terms still apply, so look them up."
    return f"## Licence\n\n{text}" + (" The Python files state their own." if bundled else "")
