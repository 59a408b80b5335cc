"""The model card."""

import json
import re
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from .flatten import PACKAGE
from .json_files import is_hub_id, scrub, without_tokens
from .source import CARD, TRAINER_TAG, SourceModel, has_tag
from .training_facts import eval_results, training_results, training_settings
from .weights import WeightPlan

_LICENCE_KEYS = ("license", "license_name", "license_link")
_TRAINING_SECTION = re.compile(r"^## Training\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)
_MEDIA = {"image": "images", "video": "videos", "audio": "audio clips"}
_SNIPPET = """```python
{imports}from transformers import AutoModelForCausalLM, AutoProcessor

name = {name}
model = AutoModelForCausalLM.from_pretrained(name{options})
processor = AutoProcessor.from_pretrained(name{options})

content = [{content}]
inputs = processor.apply_chat_template(
    [{{"role": "user", "content": content}}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
).to(model.device)
output = model.generate(**inputs, max_new_tokens=64)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def write_card(source: SourceModel, weights: WeightPlan, name: str, bundled: bool, out: Path) -> None:
    """`name` is what the snippet loads: the repository, or else the folder."""
    name = without_tokens(name)
    data = _metadata(source, weights, name)
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# {_code(name)}",
        _summary(source, weights, data.base_model),
        _usage(name, bundled, weights.config.loaded_modalities),
        _training(source),
        _limits(source, weights, bundled),
        _licence(data, bundled),
    ]
    ModelCard("\n\n".join(filter(None, sections)) + "\n").save(out / CARD)


def _metadata(source: SourceModel, weights: WeightPlan, name: str) -> ModelCardData:
    source_card = source.files.card_data()
    base = source.base.card_data() if source.base else {}
    if source.base:
        # An adapter for an export of ours descends from what that does.
        parents = source.base.hub_id or (base.get("base_model") if has_tag(base, PACKAGE) else None)
    else:
        # What `Trainer` wrote there could not be fetched, so it may be a relative path.
        parents = source.files.hub_id or (None if has_tag(source_card, TRAINER_TAG) else source_card.get("base_model"))
    parents = [name for name in (parents if isinstance(parents, list) else [parents]) if is_hub_id(name)]
    # With no base at hand, the source's card is the only witness. An adapter's says nothing of the base's licence.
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
    """A text on one line, a list of such, or else None."""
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
    text = " ".join("".join(letter if letter.isprintable() else " " for letter in without_tokens(text)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _summary(source: SourceModel, weights: WeightPlan, parents: object) -> str:
    *others, last = ["text", *(_MEDIA[modality] for modality in weights.config.loaded_modalities)]
    takes = f"{', '.join(others)} and {last}" if others else last
    text = f"A `{weights.config.model_type}` model that takes {takes}, and answers in text."
    if source.is_adapter:
        return f"{text} It is {_code(parents) if parents else 'its base model'} with a LoRA adapter merged in."
    if source.files.hub_id and not source.base:
        return f"{text} It has the weights of {_code(parents)}, without further training."
    return f"{text} It was made from {_code(parents)}." if parents else text


def _usage(name: str, bundled: bool, modalities: tuple[str, ...]) -> str:
    if bundled:
        needs = (
            f"The code is in this repository. It needs Python 3.11, torch, torchvision, Pillow and transformers 5 "
            f"(it was exported with {version('transformers')}). Video and audio files need `av`, and a SentencePiece "
            "tokenizer `sentencepiece`."
        )
    else:
        needs = f"The files are laid out like the base model's, for the programs that serve that. With {PACKAGE}:"
    parts = ['{"type": "image", "path": "image.jpg"}'] if "image" in modalities else []
    snippet = _SNIPPET.format(
        imports="" if bundled else f"import {PACKAGE}\n",
        name=json.dumps(name, ensure_ascii=not name.isprintable()),
        options=", trust_remote_code=True" if bundled else "",
        content=", ".join([*parts, '{"type": "text", "text": "What is this?"}']),
    )
    return f"## Use\n\n{needs}\n\n{snippet}"


def _training(source: SourceModel) -> str:
    lists = [
        f"{title}:\n\n" + "\n".join(f"- {_label(key)}: {_code(value)}" for key, value in scrub(facts).items())
        for title, facts in (("Settings", training_settings(source)), ("Results", training_results(source)))
        if facts
    ]
    if lists:
        return "\n\n".join(["## Training", *lists])
    if not has_tag(source.files.card_data(), PACKAGE):
        return ""
    earlier = _TRAINING_SECTION.search((source.files.folder / CARD).read_text(encoding="utf-8"))
    return earlier[0].strip() if earlier else ""


def _label(key: str) -> str:
    return re.sub(r"[\W_]+", " ", key).strip()


def _limits(source: SourceModel, weights: WeightPlan, bundled: bool) -> str:
    limits = ["It keeps the base model's limits and biases, and can describe things that are not there."]
    if source.is_adapter or source.record:
        limits.append("Fine-tuning may have weakened other skills. Any result above is on the training's own data.")
    if bundled:
        limits.append("`trust_remote_code=True` runs this repository's Python files. Read them, and pin `revision`.")
    if weights.quantization:
        limits.append(f"The weights are quantized with {_code(weights.quantization)}.")
    elif weights.tensors.keys() - weights.slots.keys():
        limits.append("Parts that the code above does not load, such as speech output or draft stages, are unchanged.")
    if weights.dequantized:
        limits.append("The weights were restored from a quantized checkpoint, and keep its rounding errors.")
    if source.is_adapter and source.record and source.record.settings.get("quantize"):
        limits.append("The adapter was trained on quantized weights and merged into the unquantized ones.")
    return "## Limits\n\n" + "\n".join(f"- {limit}" for limit in limits)


def _licence(data: ModelCardData, bundled: bool) -> str:
    if named := data.license_name or data.license:
        text = f"The weights are under the base model's licence, {_code(named)}."
    else:
        text = "No card of the base model was found that states a licence. Its terms still apply, so look them up."
    return f"## Licence\n\n{text}" + (" The Python files state their own." if bundled else "")
