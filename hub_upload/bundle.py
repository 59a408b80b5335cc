"""Copying a family's code into an export, and naming its classes in each `auto_map`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import IMAGE_PROCESSOR_MAPPING, MODEL_MAPPING, VIDEO_PROCESSOR_MAPPING, PreTrainedModel

from ..modeling.patches import use_family_quantizers
from ..modeling.quantization.plan import needs_family_quantizers
from ..processors.core.processor import MultimodalProcessor
from .flatten import PACKAGE, flat_name, flatten, notice
from .json_files import read_object, without_auto_maps, write_object
from .model_files import CONFIG, PROCESSOR_CONFIGS

# transformers imports each file that an `auto_map` names into a package of its own, so they all name this one.
ENTRY = f"modeling_{PACKAGE}"
_MODELS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")
_PIXELS: dict[str, Any] = {"AutoImageProcessor": IMAGE_PROCESSOR_MAPPING, "AutoVideoProcessor": VIDEO_PROCESSOR_MAPPING}
# The Auto classes that read each file.
_READERS = {
    CONFIG: ("AutoConfig", "AutoModel", *_MODELS, "AutoProcessor"),
    "tokenizer_config.json": ("AutoTokenizer", "AutoProcessor"),
    **dict.fromkeys(PROCESSOR_CONFIGS, ("AutoProcessor", *_PIXELS)),
}
_ENTRY_CODE = '''"""The classes that this repository's `auto_map` names."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

{imports}

_AUTO_CLASSES = {{
{rows}
}}
for _class, _auto_class in _AUTO_CLASSES.items():
    # `save_pretrained` copies the file that `__module__` names, with all that this file imports.
    _class.__module__ = __name__
    _class.register_for_auto_class(_auto_class)

# With label smoothing, `Trainer` shifts the labels only for the classes named here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["{package}/{model.config_class.model_type}"] = "{model.__name__}"
'''


def auto_classes(model: PreTrainedModel, processor: MultimodalProcessor) -> dict[str, type]:
    """The name of each Auto class that returns one of our classes for this model, mapped to that class."""
    config = type(model.config)
    classes: dict[str, Any] = {
        "AutoConfig": config,
        **dict.fromkeys(_MODELS, type(model)),
        "AutoModel": MODEL_MAPPING[config],
    }
    classes |= {"AutoProcessor": type(processor), "AutoTokenizer": type(processor.tokenizer)}
    classes |= {name: mapping[config].get("torchvision") for name, mapping in _PIXELS.items() if config in mapping}
    return {name: served for name, served in classes.items() if served and served.__module__.startswith(f"{PACKAGE}.")}


def bundled_code(classes: dict[str, type], with_quantizers: bool = False) -> dict[str, str]:
    """The bundle's Python files, by name."""
    auto_class_of = {served: name for name, served in reversed(classes.items())}
    ordered = sorted(auto_class_of, key=lambda served: (served.__module__, served.__name__))
    imported: list[Callable[..., object]] = [*ordered, use_family_quantizers] if with_quantizers else [*ordered]
    entry = _ENTRY_CODE.format(
        imports="\n".join(f"from .{flat_name(served.__module__)} import {served.__name__}" for served in imported),
        rows="\n".join(f'    {served.__name__}: "{auto_class_of[served]}",' for served in ordered),
        package=PACKAGE,
        model=classes[_MODELS[0]],
    )
    if with_quantizers:
        entry += f"\n{use_family_quantizers.__name__}()\n"
    return flatten(served.__module__ for served in imported) | {f"{ENTRY}.py": notice() + entry}


def write_bundle(model: PreTrainedModel, processor: MultimodalProcessor, out: Path) -> None:
    classes = auto_classes(model, processor)
    for name, code in bundled_code(classes, needs_family_quantizers(model)).items():
        (out / name).write_text(code, encoding="utf-8", newline="\n")
    names: dict[str, object] = {name: f"{ENTRY}.{served.__name__}" for name, served in classes.items()}
    if "AutoTokenizer" in names:
        names["AutoTokenizer"] = [names["AutoTokenizer"], None]
    for file, readers in _READERS.items():
        if (out / file).is_file():
            auto_map = {name: names[name] for name in readers if name in names}
            write_object(out / file, without_auto_maps(read_object(out / file)) | {"auto_map": auto_map})
