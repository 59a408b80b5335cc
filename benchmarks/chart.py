"""Draw results of `benchmarks.speed --json` as bars: `python -m benchmarks.chart OUT.svg TITLE=RESULTS.json ...`."""

import json
import math
import statistics
import sys
from html import escape
from pathlib import Path

from .harness import Result

LEFT, PER_DOUBLING, LINE = 300, 60, 22


def main(out: str, *sections: str) -> None:
    shapes, y = [], LINE
    for title, _, file in (section.rpartition("=") for section in sections):
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{escape(title)}</text>')
        for result in (Result(**entry) for entry in json.loads(Path(file).read_text())):
            y += LINE
            ratio = statistics.median(result.ratios)
            end = LEFT + 20 + PER_DOUBLING * math.log2(ratio)
            start, width = min(end, LEFT + 20), max(abs(end - LEFT - 20), 1)
            name = result.work + ("" if result.peer_name == "transformers" else f" ({result.peer_name})")
            shapes += [
                f'<text x="{LEFT - 40}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{start:.0f}" y="{y - 12}" width="{width:.0f}" height="15" fill="#3b7dd8"/>',
                f'<text x="{start + width + 6:.0f}" y="{y}">{ratio:.1f}</text>',
            ]
        y += LINE * 3 // 2
    shapes.append(f'<text x="{LEFT + 20}" y="{y}" fill="#555">Times as fast as the peer, on a logarithmic scale</text>')
    size = f'width="{LEFT + 7 * PER_DOUBLING + 40}" height="{y + 12}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    Path(out).write_text("\n".join([frame, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
