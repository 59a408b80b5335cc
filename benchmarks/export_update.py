"""How much of a short DPO run's gain an export of SmolVLM keeps, by default and with `--dtype bfloat16`."""

import csv
import tempfile
from pathlib import Path

import torch

import polyvlm
from polyvlm.cli.main import main
from polyvlm.utils.defaults import DEFAULT_MODEL

# The chosen reply is the bare number, and the rejected one a sentence.
PAIRS = [(f"What is {a} plus {b}?", f"{a + b}", f"The answer is {a + b}.") for a in range(2, 6) for b in range(3, 7)]


@torch.no_grad()
def measure(source: str | Path, dtype: str) -> tuple[float, torch.Tensor]:
    """The mean of log p(chosen) - log p(rejected), and the logits that predict the replies."""
    model, processor = polyvlm.load(source, dtype=dtype)
    turns = [(question, reply) for question, *replies in PAIRS for reply in replies]
    examples = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": r}]} for q, r in turns]
    batch = polyvlm.ChatCollator(processor)(examples)
    labels = batch.pop("labels")[:, 1:]
    logits = model(**batch).logits[:, :-1].float()
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(1)
    return float((losses[1::2] - losses[::2]).mean()), logits[labels != -100]


def run(folder: Path) -> None:
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "chosen", "rejected"), *PAIRS])
    options = ["--method", "dpo", "--out", str(folder / "run"), "--processor-kwargs", '{"do_image_splitting": false}']
    if main(["train", DEFAULT_MODEL, str(folder / "pairs.csv"), *options]):
        raise SystemExit(1)
    (base_margin, base), (tuned_margin, tuned) = (measure(name, "float32") for name in (DEFAULT_MODEL, folder / "run"))
    print(f"The margin is {base_margin:.3f} before training and {tuned_margin:.3f} after it.")
    for stored, loaded in (("auto", "auto"), ("bfloat16", "float32")):
        out = polyvlm.export(folder / "run", folder / stored, dtype=stored, progress=print)
        margin, logits = measure(out, loaded)
        print(
            f"--dtype {stored}: {(margin - base_margin) / (tuned_margin - base_margin):.1%} of the gain is kept, and "
            f"the logits are off by {(logits - tuned).norm() / (tuned - base).norm():.2%} of the update."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run(Path(name))
