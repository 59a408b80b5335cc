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
    files: Annotated[list[str] | None, Argument(metavar="[FILE]...", help="Images, videos and audio files.")] = None,
    prompt: Annotated[str | None, Option(help="Answer this and exit.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    schema: options.Schema = None,
    choices: options.Choices = None,
    max_new_tokens: options.MaxNewTokens = DEFAULT_MAX_NEW_TOKENS,
    temperature: Annotated[
        float | None, options.option(options.REPLIES, "0 is greedy. Default: the checkpoint's.", min=0)
    ] = None,
    thinking: options.Thinking = None,
    dtype: options.Dtype = Precision.auto,
    quantize: options.Quantize = None,
    compile: options.Compile = False,
) -> None:
    """Talk to a model about images, videos and audio."""
    from ..inference.chat import Chat
    from ..loading.load import load_model, load_processor
    from .conversation import answer, attach, converse, names_media

    if model is None or names_media(model):
        model, files = DEFAULT_MODEL, [*([model] if model else []), *(files or [])]
        print(f"No model is named, so this uses {model}.", file=sys.stderr)
    settings = {"max_new_tokens": max_new_tokens, **options.sampling(temperature)}
    settings |= options.parse_constraint(schema, choices)
    processor = load_processor(model)
    attached = attach(files or [], processor)  # Before the weights, which may take minutes.
    loaded = load_model(model, dtype, quantize, compile=compile)
    conversation = Chat(loaded, processor, system=system, enable_thinking=thinking)
    if prompt is None:
        converse(conversation, processor, attached, settings)
    else:
        answer(conversation, attached, prompt, settings)
