"""transformers' common tests, taken from the source distribution of the installed version when the tests run."""

import importlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import pytest
from filelock import FileLock
from huggingface_hub import cached_assets_path

PACKAGE = "transformers_common_tests"
FILES = ("test_configuration_common.py", "test_modeling_common.py", "test_processing_common.py")
# What those files import from parts of transformers' repository that the source distribution leaves out.
STUBS = {
    "exporters.test_export": {"ExportTesterMixin": type("ExportTesterMixin", (), {})},
    "generation.test_utils": {"GenerationTesterMixin": type("GenerationTesterMixin", (), {})},
    "utils.test_configuration_utils": {
        "config_common_kwargs": {"return_dict": False, "output_hidden_states": True, "dtype": "float16"}
    },
}


def download(folder):
    """pip asks the index that it is configured for."""
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--quiet", "--no-deps", "--no-binary", "transformers", "--no-build-isolation", "--dest", downloads]
        command = [sys.executable, "-m", "pip", "download", *options, f"transformers=={version('transformers')}"]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            reason = f"the source distribution of transformers could not be downloaded:\n{process.stderr}"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        [archive] = Path(downloads).glob("*.tar.gz")
        with tarfile.open(archive) as sources:
            for name in FILES:
                member = sources.extractfile(f"{archive.name.removesuffix('.tar.gz')}/tests/{name}")
                (folder / name).write_bytes(member.read())
    (folder / "__init__.py").touch()  # Written last, so it also shows that the folder is complete.


def add_module(name, **attributes):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(attributes)


@pytest.fixture(scope="session")
def common_tests(pytestconfig):
    """A function from a name such as "test_modeling_common" to that module of transformers."""
    folder = cached_assets_path("polyvlm", "transformers-tests", version("transformers"))
    with FileLock(folder / "download.lock"):
        if not (folder / "__init__.py").exists():
            download(folder)
    source = "".join((folder / name).read_text(encoding="utf-8") for name in FILES)
    for mark in set(re.findall(r"mark\.(\w+_tests?)\b", source)):
        pytestconfig.addinivalue_line("markers", f"{mark}: a mark of transformers' own tests")
    add_module(PACKAGE, __path__=[str(folder)])
    for name, attributes in STUBS.items():
        add_module(f"{PACKAGE}.{name}", **attributes)
    return lambda name: importlib.import_module(f"{PACKAGE}.{name}")
