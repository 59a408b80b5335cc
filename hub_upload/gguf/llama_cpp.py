"""Finding llama.cpp's converter and server, and running the converter."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...utils.errors import InputError

CONVERTER, SERVER = "convert_hf_to_gguf.py", "llama-server"
_LACKING = dict.fromkeys(("llava_onevision", "minicpmv", "minicpmo"), "it has no class for their towers")
_LACKING["deepseek_v4"] = "it reads their experts only in the released 4 bits, which an export does not keep"
# Every converter that writes projectors takes these, so the slow question is spared.
_ALWAYS_TAKEN = ("idefics3", "smolvlm")
_WITH_POLYVLM = "import polyvlm, runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
_INSTEAD = "Export it with `--code base` for vLLM, or run it in `polyvlm serve`."


def refuse_lacking(model_type: str) -> None:
    if model_type in _LACKING:
        raise InputError(
            f"llama.cpp's converter does not take models of type {model_type}: {_LACKING[model_type]}. {_INSTEAD}"
        )


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    server: str | None

    @classmethod
    def find(cls, folder: str | os.PathLike[str] | None) -> Self:
        """The programs in llama.cpp's `folder`, or without one on the PATH, where the server may be in either case."""
        root = None if folder is None else Path(folder).expanduser().resolve()
        places = [root / name for name in ("", "bin", "build/bin", "build/bin/Release")] if root else []
        converters = (Path(place, CONVERTER) for place in places or filter(None, os.get_exec_path()))
        if (converter := next(filter(Path.is_file, converters), None)) is None:
            raise InputError(
                f"llama.cpp's {CONVERTER} is not {f'in {root}' if root else 'on the PATH'}. Get it with `git clone "
                "--depth 1 https://github.com/ggml-org/llama.cpp`, and pass `--llama-cpp llama.cpp`. It needs no build."
            )
        return cls(converter, shutil.which(SERVER, path=os.pathsep.join(map(str, [*places, *os.get_exec_path()]))))

    def require_support(self, config: dict[str, Any]) -> None:
        """Refuse a model for whose decoder or tower the converter lists no class. `config` is its config.json."""
        if config["model_type"] in _ALWAYS_TAKEN:
            return
        listed = self.run(self.converter, "--print-supported-models").partition("MMPROJ models:")
        for part, names in (("text_config", listed[0]), ("vision_config", listed[2])):
            [name, *_] = (config.get(part) or {}).get("architectures") or config.get("architectures") or ["no class"]
            if name not in re.findall(r"- (\w+)", names):
                raise InputError(
                    f"the converter in {self.converter.parent} does not take models of type {config['model_type']} "
                    f"({name}). A newer llama.cpp may. Otherwise: {_INSTEAD}"
                )

    def run(self, script: Path, *arguments: str | Path, with_polyvlm: bool = False) -> str:
        """The output of a Python `script` that may import the packages of llama.cpp's folder."""
        folder = self.converter.resolve().parent
        paths = [str(folder), str(folder / "gguf-py"), *filter(None, sys.path)]
        process = subprocess.run(
            [sys.executable, "-P", *(("-c", _WITH_POLYVLM) if with_polyvlm else ()), script, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if process.returncode:
            cause = process.stdout.strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise RuntimeError(f"llama.cpp's {script.name} failed, and nothing was written: {cause}")
        return process.stdout
