"""What bundled code asks of its surroundings. `python -m tests.hub_upload.test_code` rewrites the list of names."""

import ast
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor
from transformers.dynamic_module_utils import get_imports, get_relative_import_files

import polyvlm
from polyvlm.hub_upload.bundle import ENTRY, bundled_code
from polyvlm.loading.registry import FAMILIES
from polyvlm.modeling.quantization.plan import needs_family_quantizers

from ..helpers import ROOT, encode
from .common import export

NAMES = Path(__file__).with_name("transformers_names.txt")
HEADER = """\
# Every name that bundled code imports from transformers. An export breaks when one of these goes.
# One that is not a public name of the top-level package has a reason after it.
"""
OPTIONAL = {"accelerate", "av", "bitsandbytes", "peft", "pillow_heif", "polyvlm", "pypdfium2", "rdkit", "sentencepiece"}


def imported_names():
    files = [path for name in ("configs", "modeling", "processors") for path in (ROOT / name).rglob("*.py")]
    not_exported = ("backends", "compiled", "optimizations", "stock")
    files = [path for path in files if path.parent.name not in not_exported]
    classes = {"AutoModelForCausalLM": FAMILIES[0].model}
    texts = [*(path.read_text() for path in files), bundled_code(classes)[f"{ENTRY}.py"]]
    names = set()
    for node in (node for text in texts for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and not node.level:
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return sorted(name for name in names if name.partition(".")[0] == "transformers")


def listed_names():
    """Each name with its reason."""
    lines = [line.partition("  # ") for line in NAMES.read_text().splitlines() if not line.startswith("#")]
    return {name: reason for name, _, reason in lines}


def test_the_list_of_transformers_names_is_current():
    listed = listed_names()
    assert list(listed) == imported_names(), "run `python -m tests.hub_upload.test_code`"
    assert not [name for name, reason in listed.items() if name.count(".") > 1 and not reason]


def assert_only_family_and_core(tiny, files):
    family = type(tiny.model).__module__.split(".")[2]
    allowed = {"configs.base", "modeling.core", "modeling.layers", "processors.core", "processors.media"}
    allowed |= {"utils.checkpoint_files", "utils.errors"}
    allowed |= {f"{folder}.{family}" for folder in ("configs", "modeling", "processors")}
    if needs_family_quantizers(tiny.model):
        allowed |= {"modeling.patches", "modeling.quantization"}
    assert {".".join(file.stem.split("__")[1:3]) for file in files} <= allowed
    assert any("media__audio" in file.name for file in files) == ("audio" in tiny.modalities)
    assert not [file.name for file in files if re.search(r"\b(from|import) trl\b|_getframe", file.read_text())]


@pytest.mark.slow
def test_a_bundle_has_just_its_familys_files_which_do_not_run_beside_polyvlm(tiny, tmp_path):
    out = export(tiny.folder, tmp_path / "out")
    files = set(out.glob("*.py"))
    assert files == {out / f"{ENTRY}.py", *map(Path, get_relative_import_files(out / f"{ENTRY}.py"))}
    assert not OPTIONAL & {name for file in files for name in get_imports(file)}
    assert_only_family_and_core(tiny, files - {out / f"{ENTRY}.py"})

    for file in files:
        file.write_text("raise SystemExit")
    # For a family that leaves the Auto classes to transformers, `trust_remote_code` does what it says.
    trust = not tiny.model.config.stock_class
    model = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=trust)
    assert type(polyvlm.load(out)[1]) is type(tiny.processor)
    batch = encode(AutoProcessor.from_pretrained(out, trust_remote_code=trust), tiny.conversations()[0])
    assert type(model) is type(tiny.model)
    assert torch.equal(model(**batch).logits, tiny.model(**tiny.inputs(tiny.conversations()[0])).logits)


if __name__ == "__main__":
    reasons = listed_names()
    by_module = {name.rpartition(".")[0]: reason for name, reason in reasons.items()}
    found = {name: reasons.get(name) or by_module.get(name.rpartition(".")[0]) for name in imported_names()}
    lines = [f"{name}  # {reason}" if reason else name for name, reason in found.items()]
    NAMES.write_text(HEADER + "\n".join(lines) + "\n")
