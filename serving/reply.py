"""A job's reply as the `choices` of OpenAI's API. A whole reply is its stream put together, so the two never differ."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from ..inference.confidence import TokenLogprob
from .formats import Delta
from .job import Job
from .request import ChatRequest

Choice = dict[str, Any]


async def choice_pieces(job: Job, body: ChatRequest) -> AsyncIterator[Choice]:
    """The choice of each chunk. The last has the `finish_reason` and the confidence."""
    request, reported = job.request, 0

    async def choice(delta: Delta, tokens: int) -> Choice:
        """It has the log-probabilities of those of the first `tokens` tokens that no earlier one has."""
        nonlocal reported
        logprobs = None
        if body.logprobs:
            new = await asyncio.to_thread(request.token_logprobs, reported)
            pairs = zip(request.ids[reported:tokens], new, strict=False)
            entries = [_entry(token, body.top_logprobs) for index, token in pairs if index not in request.stop_ids]
            logprobs, reported = {"content": entries}, tokens
        return {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": None}

    yield {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    async with aclosing(job.pieces()) as pieces:
        async for piece in pieces:
            for delta in job.format.read(request, piece, job.tokens_read):
                yield await choice(delta, job.tokens_read)
    for delta in job.format.finish(request):
        yield await choice(delta, len(request.ids))
    reason = "tool_calls" if job.format.has_called and request.finish_reason == "stop" else request.finish_reason
    confidence = await asyncio.to_thread(request.confidence, job.format.schema)
    yield await choice({}, len(request.ids)) | {"finish_reason": reason, **confidence}


def whole_choice(pieces: Sequence[Choice]) -> Choice:
    message: dict[str, Any] = {"role": "assistant"}
    calls: dict[int, dict[str, Any]] = {}
    for delta in (piece["delta"] for piece in pieces):
        for field in delta.keys() & {"content", "reasoning_content"}:
            message[field] = message.get(field, "") + delta[field]
        for call in delta.get("tool_calls", ()):
            if (index := call.pop("index")) in calls:
                calls[index]["function"]["arguments"] += call["function"]["arguments"]
            else:
                calls[index] = call
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": list(calls.values())}
    choice = {key: value for key, value in pieces[-1].items() if key != "delta"} | {"message": message}
    if choice["logprobs"]:
        choice["logprobs"] = {"content": [entry for piece in pieces[1:] for entry in piece["logprobs"]["content"]]}
    return choice


def _entry(token: TokenLogprob, alternatives: int) -> dict[str, object]:
    def fields(token: TokenLogprob) -> dict[str, object]:
        return {"token": token.bytes.decode(errors="replace"), "logprob": token.logprob, "bytes": list(token.bytes)}

    return fields(token) | {"top_logprobs": list(map(fields, token.top_logprobs[:alternatives]))}
