"""Teach SmolVLM2 in which direction a shape moves, and score it before and after on clips that it has not seen.

python -m benchmarks.motion FOLDER [--split validation] [flags of `polyvlm train`]

A clip has two frames, in which a shape crosses from one side to the other. Every clip also occurs backwards, with the
opposite answer. So each frame occurs with both answers, and a model that ignores their order gets exactly half right.
"""

import argparse
import csv
import json
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

from polyvlm.cli.main import main as command

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROMPT = "Left or right?"
TRAINING = ["--epochs", "14", "--batch-size", "8", "--accumulate", "1"]
SCENES = {"train": 16, "validation": 10, "test": 40}  # Each gives two clips.
SIDE = 128  # Of a frame, and of the model's tile.


def scene(chance: random.Random) -> list[Image.Image]:
    """A disc or a square of a random size and colour, first at the left and then at the right."""
    size, colour = chance.randint(44, 52), tuple(chance.randint(0, 80) for _ in range(3))
    top = (SIDE - size) // 2 + chance.randint(-8, 8)
    shape = chance.choice([ImageDraw.ImageDraw.ellipse, ImageDraw.ImageDraw.rectangle])
    frames = []
    for left in (chance.randint(0, 8), SIDE - size - chance.randint(0, 8)):
        frames.append(Image.new("RGB", (SIDE, SIDE), "white"))
        shape(ImageDraw.Draw(frames[-1]), (left, top, left + size - 1, top + size - 1), colour)
    return frames


def write_clip(path: Path, frames: list[Image.Image]) -> None:
    """One frame a second. The codec is lossless, so that its artefacts cannot tell a frame's place in the clip."""
    with av.open(path, "w") as container:
        stream = container.add_stream("png", rate=1, width=SIDE, height=SIDE, pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def write_split(folder: Path, split: str) -> str:
    """Write the clips of `split`, and return the path of their table."""
    chance, rows = random.Random(split), [("video", "answer")]
    for _ in range(SCENES[split]):
        frames = scene(chance)
        for answer, ordered in (("Right", frames), ("Left", frames[::-1])):
            rows.append((f"{split}-{len(rows)}.mov", answer))
            write_clip(folder / rows[-1][0], ordered)
    with (table := folder / f"{split}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return str(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="where the clips, the run and the scores go")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="the clips to score")
    options, flags = parser.parse_known_args()
    (clips := options.folder / "clips").mkdir(parents=True, exist_ok=True)
    run, edge = str(options.folder / "run"), {"longest_edge": SIDE}
    task = ["--prompt", PROMPT, "--choices", "Left,Right"]
    task += ["--processor-kwargs", json.dumps({"size": edge, "max_image_size": edge})]
    training = ["train", MODEL, write_split(clips, "train"), "--out", run, *task, *TRAINING, *flags]
    scoring = ["eval", run, write_split(clips, options.split), "--metric", "exact"]
    if not Path(run, "adapter_config.json").exists() and command(training):
        raise SystemExit("training failed")
    raise SystemExit(command([*scoring, "--out", str(options.folder / options.split)]))


if __name__ == "__main__":
    main()
