"""`model.chat(...)` as MiniCPM-V's model cards call it."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from transformers import AutoProcessor, RepetitionPenaltyLogitsProcessor

from ...utils.errors import InputError
from .streaming import stream_reply

_SAMPLING = {"do_sample": True, "top_p": 0.8, "top_k": 100, "temperature": 0.7, "repetition_penalty": 1.05}
_BEAMS = {"do_sample": False, "num_beams": 3, "repetition_penalty": 1.2}
_PROCESSOR_OPTIONS = ("max_slice_nums", "use_image_id", "temporal_ids", "enable_thinking")
_BESIDES_TEXT = (
    "return_dict_in_generate",
    "output_scores",
    "output_logits",
    "output_hidden_states",
    "output_attentions",
)
_THINK = "<think>\n"

_COMMON = ("vision_hidden_states", "max_new_tokens")
_LATER = ("sampling", "max_inp_length", "system_prompt", "stream")
_POSITIONAL = {
    "2.0": ("context", "tokenizer", *_COMMON, "sampling", "max_inp_length"),
    "2.5": ("tokenizer", "processor", *_COMMON, *_LATER),
}
_POSITIONAL_SINCE_2_6 = ("tokenizer", "processor", *_COMMON, "min_new_tokens", *_LATER, *_PROCESSOR_OPTIONS)


class ModelCardChat:
    def chat(self: Any, image: Any = None, msgs: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Answer `msgs`, with the authors' arguments, decoding settings and return values.

        A message's content is a string, or a list of strings and images. `image` goes before the first message's
        text. Keywords that are not the authors' go to `generate`. With `num_return_sequences`, an answer is a list.
        """
        version = self.config.release.name
        names = _POSITIONAL.get(version, _POSITIONAL_SINCE_2_6)
        if len(args) > len(names):
            raise TypeError(f"chat() takes at most {len(names) + 2} positional arguments")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        options = {name: value for name, value in arguments.items() if value is not None and name != "context"}
        if "vision_hidden_states" in options:
            raise InputError("`vision_hidden_states` is not supported. Call `generate` with `mm_encoder_outputs`.")
        if name := next(filter(options.get, _BESIDES_TEXT), None):
            raise InputError(f"`chat` returns text, and has no place for `{name}`. Pass that to `generate`.")

        msgs = json.loads(msgs) if isinstance(msgs, str) else msgs
        if not isinstance(msgs, list) or not msgs:
            raise InputError("`msgs` must be a list of messages, or a list of such lists.")
        batched, stream = isinstance(msgs[0], list), options.pop("stream", False)
        if batched and (image is not None or stream):
            raise InputError("a batch can neither take `image` nor stream. Put each image into its own message.")

        processor, tokenizer = options.pop("processor", None), options.pop("tokenizer", None)
        if processor is None and not self.name_or_path:
            raise InputError("this model was not loaded from a checkpoint, so it knows no processor. Pass `processor`.")
        processor = processor or AutoProcessor.from_pretrained(
            self.name_or_path, tokenizer=tokenizer, trust_remote_code=self.is_remote_code()
        )
        system = options.pop("system_prompt", "")
        prefix = _THINK if options.get("enable_thinking") else ""
        inputs = processor.apply_chat_template(
            [_conversation(turns, image, system) for turns in (msgs if batched else [msgs])],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            padding_side="left",
            **{name: options.pop(name) for name in _PROCESSOR_OPTIONS if name in options},
        ).to(self.device)
        length = inputs["input_ids"].shape[1]
        if length > (limit := options.pop("max_inp_length", length)):
            raise InputError(f"the prompt has {length} tokens, more than `max_inp_length`={limit}. Raise that limit.")

        settings = _settings(version, options)
        generate = partial(self.generate, **inputs, **_penalise_new_tokens_only(settings, length))
        text, count = processor.text_encoder(), settings.get("num_return_sequences", 1)
        if stream:
            if settings.get("num_beams", 1) > 1 or count > 1:
                raise InputError("beams and several replies cannot stream. Pass `sampling=True`, for one reply.")
            return _stream(prefix, stream_reply(generate, text, self.device.type))
        replies = [prefix + text.decode_reply(ids[length:]).strip() for ids in generate().tolist()]
        answers = replies if count == 1 else [replies[start : start + count] for start in range(0, len(replies), count)]
        if version == "2.0" and not batched:
            return answers[0], [*msgs, {"role": "assistant", "content": replies[0]}], settings
        return answers if batched else answers[0]


def _conversation(msgs: list[Any], image: Any, system: str) -> list[Any]:
    messages = [{"role": "system", "content": system}] if system else []
    for message in msgs:
        if isinstance(message, Mapping) and message.get("content") is not None:
            content = message["content"]
            parts = list(content) if isinstance(content, list | tuple) else [content]
            parts = [part if isinstance(part, str | Mapping) else {"type": "image", "image": part} for part in parts]
            if image is not None and message.get("role") != "system":
                parts, image = [{"type": "image", "image": image}, *parts], None
            message = {**message, "content": parts}
        messages.append(message)
    return messages


def _settings(version: str, options: dict[str, Any]) -> dict[str, Any]:
    sampling = _SAMPLING | ({"repetition_penalty": 1.03} if version == "4.5" else {})
    defaults = sampling if options.pop("sampling", True) else _BEAMS
    return {"max_new_tokens": 1024 if version in ("2.0", "2.5") else 2048} | defaults | options


def _penalise_new_tokens_only(settings: dict[str, Any], prompt_length: int) -> dict[str, Any]:
    """The authors generate from embeddings, so their repetition penalty does not see the prompt."""
    penalty = RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"]), prompt_length)
    return settings | {"repetition_penalty": 1.0, "logits_processor": [penalty, *settings.get("logits_processor", ())]}


def _stream(prefix: str, pieces: Iterator[str]) -> Iterator[str]:
    if prefix:
        yield prefix
    yield from pieces
