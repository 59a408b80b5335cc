"""`polyvlm chat`: one streamed answer, or a conversation."""

import sys
from typing import Annotated

from typer import Argument, Option

from ..utils.defaults import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, Precision
from . import options


def chat(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help=f"A hub id, a folder or an adapter. Default: {DEFAULT_MODEL}.")
    ] = None,
    files: Annotated[list[str] | None, Argument(metavar="[FILE]...", help="Images, PDFs, videos or audio.")] = None,
    prompt: Annotated[str | None, Option(help="Answer this question and exit.")] = None,
    pages: options.Pages = None,
    task: options.Task = None,
    system: options.System = None,
    processor_kwargs: options.ProcessorKwargs = "{}",
    image_tokens: options.ImageTokens = None,
    schema: options.Schema = None,
    choices: options.Choices = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[
        float | None,
        options.option(options.REPLIES, "For sampling; 0 is greedy. Default: the checkpoint's.", min=0),
    ] = None,
    thinking: options.Thinking = None,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = None,
) -> None:
    """Talk to a model about images, documents, videos and audio."""
    from ..inference.chat import Chat
    from ..loading.load import load_model
    from .conversation import Conversation, attach, names_media
    from .tasks import task_processor

    if model is None or names_media(model):
        model, files = DEFAULT_MODEL, [*([model] if model else []), *(files or [])]
        print(f"No model is named, so this uses {model}.", file=sys.stderr)
    processor = task_processor(
        model, task, system, processor_kwargs, thinking, schema, choices, image_tokens=image_tokens
    )
    attached = attach(files or [], processor, pages)  # Before the weights, which may take minutes.
    loaded = load_model(model, dtype, quantize, compile=compile)
    if processor.task:
        print(processor.task.describe(), file=sys.stderr)
    generate_kwargs = {"max_new_tokens": max_new_tokens, **options.sampling(temperature)}
    conversation = Conversation(
        Chat(loaded, processor), processor, generate_kwargs, attached, pages, on_cpu=loaded.device.type == "cpu"
    )
    if prompt is None:
        conversation.read_turns()
    else:
        conversation.answer(prompt)
