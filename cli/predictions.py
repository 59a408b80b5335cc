"""What `polyvlm predict` and `polyvlm eval` share: the run that their arguments ask for, and its summary."""

import sys
from typing import Any

from ..data.dataset import list_errors
from ..inference.constraints import grammar_of
from ..inference.prediction_file import PredictionFile
from ..inference.run import PredictionRun
from ..utils.checkpoint_files import without_nones
from ..utils.distributed import say
from . import options


def prediction_run(values: dict[str, Any]) -> PredictionRun:
    """The run that the `values` of a command's arguments ask for."""
    processor_kwargs = options.parse_processor_kwargs(values["processor_kwargs"])
    return PredictionRun(
        **{name: values[name] for name in ("model", "dtype", "quantize", "compile", "batch_size")},
        grammar=grammar_of(**options.parse_constraint(values["schema"], values["choices"])),
        processor_kwargs=processor_kwargs | without_nones({"enable_thinking": values["thinking"]}),
        generate_kwargs={"max_new_tokens": values["max_new_tokens"], **options.sampling(values.get("temperature", 0))},
    )


def summarize(file: PredictionFile) -> int:
    """Say what `file` holds, and return its number of errors."""
    errors = [line["error"] for line in file if "error" in line]
    cut = sum(line.get("finish_reason") == "length" for line in file)
    say(f"{file.path} has {len(file.examples) - len(errors):,} predictions.")
    if cut:
        say(f'--max-new-tokens cut off {cut:,} of them. Their `finish_reason` is "length".')
    if errors:
        remedy = "Correct them, and the same command tries them again."
        say(f"{list_errors(errors)}\nerror: {len(errors):,} example(s) have no prediction. {remedy}", sys.stderr)
    return len(errors)
