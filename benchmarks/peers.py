"""vLLM and llama.cpp. Each runs a model's decoder alone, in an environment and a process of its own."""

import json
import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

# For a prompt and a number of steps: the seconds of the steps, and the first token's largest log-probabilities.
Decoder = Callable[[list[int], int], tuple[float, dict[Any, float]]]
_VLLM = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
_VLLM["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"  # Or it would compute on one core fewer than the others.


def save_decoder(model: Any, folder: Path) -> None:
    config = model.config.get_text_config()
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(config)
    decoder.model, decoder.lm_head = model.get_decoder(), model.lm_head
    decoder.float().save_pretrained(folder)


@contextmanager
def worker(python: str, name: str, folder: Path, *arguments: object) -> Iterator[Decoder]:
    """It is stopped between its turns, so that no thread of it spins while another side is timed."""
    command = [python, str(Path(__file__).with_name(f"{name}_worker.py")), str(folder), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (log := (folder / f"{name}.log").open("a"))}
    with log, subprocess.Popen(command, text=True, env=os.environ | _VLLM, start_new_session=True, **pipes) as process:

        def decode(ids: list[int], tokens: int) -> Any:
            os.killpg(process.pid, signal.SIGCONT)
            print(json.dumps([ids, tokens]), file=process.stdin, flush=True)
            printed = []
            for line in process.stdout or ():
                if line.startswith("RESULT"):
                    os.killpg(process.pid, signal.SIGSTOP)
                    return json.loads(line.removeprefix("RESULT"))
                printed.append(line)
            raise SystemExit(f"{''.join(printed)}{Path(log.name).read_text()[-3000:]}\n{name} has stopped.")

        try:
            yield decode
        finally:
            os.killpg(process.pid, signal.SIGKILL)
