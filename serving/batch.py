"""One call of `generate` for several requests, each of which has its own options and ends at its own time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from threading import get_ident
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ..inference.generation import Generation
from ..processors.core.sequences import TokenSequence
from .job import Job

# The samplers choose the tokens, and `generate` just takes those.
OPTIONS = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1.0}


class _AllDone(Exception):
    """Ends a generation that no one waits for."""


def generate_batch(generation: Generation, jobs: Sequence[Job]) -> None:
    """A job that has part of its reply, from a batch that failed, goes on from there."""
    decoder, thread = generation.processor.text_encoder(), get_ident()

    def choose(seen: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.full_like(scores, -torch.inf)
        for index, job in enumerate(jobs):
            try:
                if not job.done:
                    token = job.sampler(seen[index, None], job.ids, scores[index, None])
                    job.add(token, decoder, generation.stop_ids)
            except Exception as error:
                job.fail(error)
            chosen[index, 0 if job.done else job.ids[-1]] = 0
        return chosen

    def stop_if_done(*_: Any) -> None:
        if get_ident() == thread and all(job.done for job in jobs):
            raise _AllDone

    stop_if_done.is_optimization = True  # type: ignore[attr-defined]
    longest = max(job.max_tokens - len(job.ids) for job in jobs)
    with suppress(_AllDone), register_module_forward_pre_hook(stop_if_done):
        generation.run(list(map(_so_far, jobs)), logits_processor=[choose], max_new_tokens=longest)


def _so_far(job: Job) -> TokenSequence:
    prompt = job.prompt
    return replace(prompt, ids=prompt.ids + job.ids, token_types=prompt.token_types + [0] * len(job.ids))
