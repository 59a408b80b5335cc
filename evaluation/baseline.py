"""The metric that suits a task, and the score to beat: that of giving the same answer to every example."""

import json
from collections import Counter
from collections.abc import Sequence
from statistics import median

from ..processors.core.task import Task
from .answers import normalize_answer, without_reasoning
from .letters import bare_letter
from .metrics import ERROR_RATES, merit, overall, score_reply

_CANDIDATES = 10  # How many of the commonest references are tried as the constant answer.
_SHORT_ANSWER = 5  # Words. A longer answer is hardly ever matched exactly.


def default_metric(task: Task, references: Sequence[Sequence[str]]) -> str:
    """The metric to use if the user names none. `references` has the right answers of each example."""
    answers = [without_reasoning(texts[0]) for texts in references if texts]
    if task.fields:
        return "json_fields"
    if task.choices:  # Letters may stand for references such as "B. Paris".
        return "choice" if all(map(bare_letter, task.choices)) and set(answers) - set(task.choices) else "exact"
    if not answers:
        return "exact"
    if all(isinstance(_json_of(answer), dict | list) for answer in answers):
        return "json_fields"
    if all(map(bare_letter, answers)):
        return "choice"
    return "exact" if median(len(normalize_answer(answer).split()) for answer in answers) <= _SHORT_ANSWER else "cer"


def best_constant(
    references: Sequence[Sequence[str]], metric: str, normalize: bool = False, choices: Sequence[str] | None = None
) -> tuple[str, float]:
    """The best of the commonest answers, and its score. For JSON, that has the commonest value of each field."""

    def score(answer: str) -> float:
        scores = (score_reply(answer, texts, [metric], normalize, choices or ())[metric] for texts in references)
        return overall(list(scores))

    counts = Counter(text for texts in references for text in dict.fromkeys(texts))
    spellings = Counter(map(normalize_answer, counts.elements()))
    ranked = sorted(counts, key=lambda text: (spellings[normalize_answer(text)], counts[text]), reverse=True)
    candidates = ranked[:_CANDIDATES]
    if metric == "json_fields":
        candidates.insert(0, _commonest_fields([texts[0] for texts in references], normalize))
    if metric in ERROR_RATES:
        candidates.append("")
    return max(((answer, score(answer)) for answer in candidates), key=lambda pair: merit(metric, pair[1]))


def _commonest_fields(answers: Sequence[str], normalize: bool) -> str:
    def form(value: object) -> str:
        return json.dumps(normalize_answer(value) if normalize and isinstance(value, str) else value, sort_keys=True)

    columns: dict[str, list[object]] = {}
    for answer in answers:
        fields = _json_of(without_reasoning(answer))
        for name, value in fields.items() if isinstance(fields, dict) else ():
            columns.setdefault(name, []).append(value)
    commonest = {}
    for name, values in columns.items():
        forms = list(map(form, values))
        commonest[name] = values[forms.index(Counter(forms).most_common(1)[0][0])]
    return json.dumps(commonest, ensure_ascii=False)


def _json_of(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
