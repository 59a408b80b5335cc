"""The chat template for llama.cpp, and the Modelfile for Ollama, so that both write the prompt that polyvlm writes.

Both programs put a marker of their own into a message's text where an image stands, and so a template takes the image
for text. They write the tags around the image themselves, but not the spaces that a template writes there.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...processors.core.messages import Media, Message
from ...processors.core.processor import MultimodalProcessor
from ...utils.errors import InputError
from ..engines import template_variables, with_task_line

Turn = tuple[str, list[str | Media]]  # A role, and the parts of its message.

MODEL, PROJECTOR = "model.gguf", "mmproj.gguf"
_MARKER_START, _MARKER_END = "<__media", "__>"  # llama.cpp may write random letters between the two.
_PROBE = "\ue000"  # No template and no task has this character.

# Ollama writes an image as `[img-0]`, with an empty line after it if it came as a part of a message. The words in
# capitals stand for what the chat template writes in those places.
_GO_TEMPLATE = r"""
{{ $first := true }}
{{ range .Messages }}
    {{ if eq .Role "user" }}
        {{ if not $first }}BEFORE_QUESTION
        {{ else if $.System }}BEFORE_SYSTEM{{ $.System }}AFTER_SYSTEM
        {{ else }}START
        {{ end }}
        {{ $first = false }}
        {{ if and (ge (len .Content) 7) (eq (slice .Content 0 5) "[img-") (eq (slice .Content 6 7) "]") }}
            {{ slice .Content 0 7 }}AFTER_IMAGE
            {{ if and (ge (len .Content) 9) (eq (slice .Content 7 9) "\n\n") }}{{ slice .Content 9 }}
            {{ else }}{{ slice .Content 7 }}
            {{ end }}
        {{ else }}BEFORE_TEXT{{ .Content }}
        {{ end }}
    {{ else if eq .Role "assistant" }}BEFORE_REPLY{{ .Content }}
    {{ end }}
{{ end }}END
"""


class Spacing(NamedTuple):
    """The white space that only text gets at the start of a message, and that which follows only an image."""

    opening: str  # The last line before a user's text, with `before_text` at its end.
    before_text: str
    after_image: str


def _render(processor: MultimodalProcessor, *turns: Turn) -> str:
    messages: list[Message] = [{"role": role, "content": content} for role, content in turns]
    if processor.task.system and turns[0][0] != "system":
        messages.insert(0, {"role": "system", "content": [processor.task.system]})
    return processor.sort_arguments(add_generation_prompt=True)[0].render(messages)


def _spacing(processor: MultimodalProcessor) -> Spacing:
    with_text = _render(processor, ("user", [_PROBE])).rpartition(_PROBE)[0]
    with_image = _render(processor, ("user", [Media("image", None), _PROBE])).rpartition(_PROBE)[0]
    before, _, after = with_image.rpartition(processor.markers["image"])
    before_text = with_text.removeprefix(before)
    opening = with_text.rpartition("\n")[2]
    return Spacing(opening, before_text if before_text.isspace() else "", after[len(after.rstrip()) :])


def llama_cpp_template(processor: MultimodalProcessor) -> str:
    """The model's template with the task. llama.cpp defines some variables itself, so the task's are set outright."""
    variables = "".join(f"{{% set {name} = {value!r} %}}" for name, value in template_variables(processor).items())
    template = variables + with_task_line(processor, literal=_jinja_literal)
    opening, before_text, after_image = _spacing(processor)
    if not before_text and not after_image:
        return template
    start, end, rendered = _jinja_literal(_MARKER_START), _jinja_literal(_MARKER_END), "rendered"
    if before_text:
        as_text, as_image = opening + _MARKER_START, opening.removesuffix(before_text) + _MARKER_START
        rendered += f".replace({_jinja_literal(as_text)}, {_jinja_literal(as_image)})"
    template = template.removesuffix("\n")  # Jinja drops a template's last line break, but not a block's.
    return (
        f"{{% set rendered %}}{template}{{% endset %}}{{% if {start} in rendered %}}"
        f"{{% set marker = {start} + rendered.split({start})[1].split({end})[0] + {end} %}}"
        f"{{{{ {rendered}.replace(marker, marker + {_jinja_literal(after_image)}) }}}}"
        "{% else %}{{ rendered }}{% endif %}"
    )


def _jinja_literal(value: object) -> str:
    """llama.cpp's Jinja knows no escapes by number, so other characters stand as they are."""
    return json.dumps(value, ensure_ascii=False)


def end_of_turn(processor: MultimodalProcessor, stops: Sequence[str]) -> str:
    """The one of `stops` with which the template ends a reply, and so the one that a tuned model writes."""
    after = _turns(processor)[2]
    return min((stop for stop in stops if stop in after), key=after.index, default=stops[0])


def _turns(processor: MultimodalProcessor, *first: Turn) -> list[str]:
    """What the template writes around the texts of a question, a reply and another question."""
    turns: list[Turn] = [*first, ("user", [_PROBE]), ("assistant", [_PROBE]), ("user", [_PROBE])]
    pieces = _render(processor, *turns).split(_PROBE)
    if len(pieces) != len(turns) + 1:
        raise InputError("the chat template does not write each message once, so Ollama's cannot be derived from it.")
    tokenizer = processor.tokenizer
    if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:  # Then Ollama adds it too.
        pieces[0] = pieces[0].removeprefix(tokenizer.bos_token)
    return pieces


def modelfile(processor: MultimodalProcessor, stops: Sequence[str], sampling: Mapping[str, float]) -> str:
    lines = [f"FROM ./{MODEL}", f"FROM ./{PROJECTOR}", f'TEMPLATE """{_ollama_template(processor)}"""']
    if processor.task.system and _can_quote(processor.task.system):  # Otherwise only the template holds it.
        lines.append(f'SYSTEM """{processor.task.system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    return "\n".join(lines) + "\n"


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and Ollama drops the characters that cannot be printed."""
    return '"""' not in f'"{text}"' and re.sub("[\n\t]", "", text).isprintable()


def _ollama_template(processor: MultimodalProcessor) -> str:
    start, before_reply, before_question, end = _turns(processor)
    _, before_text, after_image = _spacing(processor)
    try:
        before_system, after_system, *_ = _turns(processor, ("system", [_PROBE]))
    except InputError:  # The model has no system role, so such a prompt goes before the first question.
        before_system, after_system = start, "\n\n"
    texts = {
        "START": start.removesuffix(before_text),
        "BEFORE_SYSTEM": before_system,
        "AFTER_SYSTEM": after_system.removesuffix(before_text),
        "BEFORE_QUESTION": before_question.removesuffix(before_text),
        "BEFORE_TEXT": before_text,
        "AFTER_IMAGE": after_image,
        "BEFORE_REPLY": before_reply,
        "END": end,
    }
    return re.sub(r"[A-Z_]{3,}", lambda name: _go(texts[name[0]]), re.sub(r"\n *", "", _GO_TEMPLATE))


def _go(text: str) -> str:
    """An action that writes `text`. It stays on one line and has no bare quote, so that no text ends the template."""
    escaped = "".join(
        c if c.isprintable() and c not in '"\\' else {"\n": "\\n"}.get(c, f"\\U{ord(c):08x}") for c in text
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""
