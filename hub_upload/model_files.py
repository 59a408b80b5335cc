"""The names of the files that belong to a model. No other file is exported, replaced or deleted."""

import re
from collections.abc import Iterable
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

from ..processors.core.task import TASK_FILE
from .flatten import PACKAGE
from .json_files import read_object

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
CARD, MODELFILE = "README.md", "Modelfile"
PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

# Each pattern below matches a whole path within a model's folder.
SETTINGS = "|".join(map(re.escape, PROCESSOR_CONFIGS))
TEMPLATES = r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
TOKENIZER = (
    r"(tokenizer|tokenizer_config|vocab|added_tokens|special_tokens_map)\.json|merges\.txt"
    r"|(spiece|sentencepiece\.bpe|tiktoken)\.model|tekken\.json"
    r"|tokenizer(_FASTA|_IUPAC|_SMILES)?\.model"  # Intern-S1 has three scientific vocabularies.
)
LICENCES = r"(MODEL_)?(LICEN[SC]E|NOTICE|COPYING|USE_POLICY)([-_](MODEL|CODE|APACHE|MIT|QWEN))?(\.md|\.txt)?"
# What the authors' code needs for speech output: Qwen2.5-Omni's voices, and MiniCPM-o's vocoder and its tokenizer.
SPEECH = r"spk_dict\.pt|assets/Vocos\.pt|assets/chattts_tokenizer/(tokenizer(_config)?|special_tokens_map)\.json"
WEIGHTS = (
    r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors"  # Qwen3.5's shards have the suffix twice.
    r"|model\.safetensors\.index\.json|adapter_model\.(safetensors|bin)"
)
# The first release joined the parts of a module's name with one underscore.
BUNDLED_CODE = rf"modeling_{PACKAGE}\.py|{PACKAGE}__?(configs|modeling|processors|utils)_\w+\.py"
# What `from_pretrained` may read. Such a file of an earlier model would be loaded with a new one, or in its place.
LOADED = "|".join(
    [
        *map(re.escape, (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, TASK_FILE)),
        *(SETTINGS, TEMPLATES, TOKENIZER, WEIGHTS, BUNDLED_CODE),
    ]
)
# What a user may edit without changing the weights.
EDITABLE = f"{re.escape(CARD)}|{LICENCES}|{MODELFILE}"

_SUBFOLDERS = ("additional_chat_templates", "assets", "assets/chattts_tokenizer")


def matching(names: Iterable[str], *patterns: str) -> set[str]:
    return {name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)}


def find_files(folder: Path, *patterns: str) -> set[str]:
    """The paths within `folder` of the files that match one of `patterns`. A broken link counts as a file."""
    paths = [path for parent in ("", *_SUBFOLDERS) for path in (folder / parent).glob("*") if not path.is_dir()]
    return matching((path.relative_to(folder).as_posix() for path in paths), *patterns)


def named_code(path: Path) -> set[str]:
    """The Python files of the same repository that the `auto_map` of the config file `path` names."""
    auto_map = read_object(path).get("auto_map") or {}
    entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    return {f"{module}.py" for name in classes if (module := name.partition(".")[0]).isidentifier()}


def find_code(folder: Path) -> set[str]:
    """The Python files in `folder` that its configs name, and those that they import."""
    configs = (CONFIG, "tokenizer_config.json", *PROCESSOR_CONFIGS)
    found: set[str] = set()
    waiting = set().union(*(named_code(folder / name) for name in configs))
    while waiting:
        if (folder / (name := waiting.pop())).is_file():
            found.add(name)
            waiting |= {f"{module}.py" for module in get_relative_imports(folder / name) if module.isidentifier()}
            waiting -= found
    return found
