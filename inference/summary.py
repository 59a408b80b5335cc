"""What a command took its input to mean, which it prints before it starts to work."""

from contextlib import suppress

from ..data.dataset import Examples
from ..data.layouts import options_of, question_of
from ..processors.core.processor import MultimodalProcessor
from ..utils.errors import InputError
from .constraints import grammar_of
from .prompts import prompt_options

_LONGEST_SHOWN = 1200  # Characters of the first example.


def describe_input(examples: Examples, processor: MultimodalProcessor, with_reply: bool = False) -> str:
    """The task, the roles of the columns, and the first good example in the model's chat template."""
    lines = [processor.task.describe()] if processor.task else []
    lines.append(examples.describe())
    if with_reply and examples.classes and examples.classes == processor.task.choices:
        count = len(examples.classes)
        lines.append(f"The {count:,} class labels are saved as the task's choices, so each reply will be one of them.")
    grammar = grammar_of(processor.task.schema, processor.task.choices)
    for index in range(len(examples)):
        with suppress(InputError):  # The command reports the bad examples later.
            example = examples[index]
            if with_reply:
                prompt = processor.apply_chat_template(example["messages"], **options_of(example))
            else:
                options = prompt_options(grammar, options_of(example))
                prompt = processor.apply_chat_template(question_of(example), **options)
            lines += [f"The first example ({examples.place(index)}), as the model sees it:", _shortened(prompt)]
            break
    return "\n".join(filter(None, lines))


def _shortened(prompt: str) -> str:
    if len(prompt) > _LONGEST_SHOWN:
        half = _LONGEST_SHOWN // 2
        prompt = f"{prompt[:half]} [... {len(prompt) - 2 * half:,} more characters ...] {prompt[-half:]}"
    return "\n".join(f"    {line}" for line in prompt.splitlines())
