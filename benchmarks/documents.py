"""The cost of reading PDFs of 20 and 200 pages, in CPU time and peak memory. Needs Linux.

python benchmarks/documents.py
"""

import contextlib
import io
import multiprocessing
import tempfile
import time
from pathlib import Path

import pypdfium2
from matplotlib.figure import Figure
from video_seeking import memory

import polyvlm

A4 = (8.27, 11.69)  # Inches.
# A heading: the file's pages, the pages that are chosen, and the limit on pages.
CASES = {
    "20 pages": (20, None, 100),
    "200 pages, with the limit raised": (200, None, 200),
    "20 of 200 pages": (200, "181-200", 100),
    "200 pages, refused": (200, None, 100),
}


def write_files(folder: Path) -> None:
    """A page of 60 lines of text, and a scan of it as a JPEG of 300 dpi, each repeated."""
    figure, text, scan = Figure(A4), io.BytesIO(), io.BytesIO()
    figure.text(0.1, 0.05, "\n".join(f"{line}. {'The quick brown fox jumps over the dog. ' * 2}" for line in range(60)))
    figure.savefig(text, format="pdf")
    pypdfium2.PdfDocument(text)[0].render(scale=300 / 72).to_pil().save(scan, "PDF", resolution=300)
    for kind, page in (("Text", text), ("Scans", scan)):
        for count in (20, 200):
            pdf = pypdfium2.PdfDocument.new()
            for _ in range(count):  # Each page then has its own fonts and images.
                pdf.import_pages(pypdfium2.PdfDocument(page))
            pdf.save(folder / f"{kind}-{count}.pdf")


def measure(path: Path, pages: str | None, limit: int) -> tuple[float, float, int]:
    """Seconds, added MiB and the pages that were read, in a process of its own."""
    polyvlm.limits.document_pages, read = limit, 0
    before, start = memory("VmRSS"), time.process_time()
    with contextlib.suppress(polyvlm.InputError):
        read = len(polyvlm.load_document(path, pages))
    return time.process_time() - start, memory("VmHWM") - before, read


def main() -> None:
    print(f"| PDF | {' | '.join(CASES)} |\n{'|---' * (len(CASES) + 1)}|")
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool,
    ):
        pool.apply(write_files, (Path(folder),))
        for kind in ("Text", "Scans"):
            runs = [
                pool.apply(measure, (Path(folder, f"{kind}-{count}.pdf"), *rest)) for count, *rest in CASES.values()
            ]
            assert [read for _, _, read in runs] == [20, 200, 20, 0]
            print(
                f"| {kind} | {' | '.join(f'{seconds:.2f} s, {size:.0f} MiB' for seconds, size, _ in runs)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
