"""`--review-below`: which predictions a person should check."""

from .prediction_file import Line, PredictionFile


def needs_review(line: Line, threshold: float, field: str | None = None) -> bool:
    """Whether a reply, or one field of it, is doubtful. One that failed, was cut off or has no confidence always is."""
    confidence = line.get("confidence") if field is None else (line.get("field_confidence") or {}).get(field)
    is_sure = confidence is not None and confidence >= threshold
    return "error" in line or line.get("finish_reason") == "length" or not is_sure


def mark_lines(file: PredictionFile, threshold: float | None) -> int:
    """Give each line its `needs_review`, or remove an earlier one if there is no threshold. Returns how many do."""

    def marked(line: Line) -> Line:
        line = line.copy()
        if threshold is None:
            line.pop("needs_review", None)
        else:
            line["needs_review"] = needs_review(line, threshold)
        return line

    if any(marked(line) != line for line in file):
        file.rewrite(map(marked, file))
    return sum(line.get("needs_review", False) for line in file)
