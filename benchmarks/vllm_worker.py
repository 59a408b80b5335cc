"""Runs in vLLM's environment, with its compiler on, and answers the requests of `peers.py`."""

import json
import sys
import time

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(sys.argv[1], skip_tokenizer_init=True, dtype="bfloat16", max_model_len=2048, max_num_seqs=1)

    def decode(ids: list[int], tokens: int, logprobs: int | None = None) -> tuple[float, list]:
        settings = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=logprobs, detokenize=False
        )
        start = time.perf_counter()
        [answer] = engine.generate({"prompt_token_ids": ids}, settings, use_tqdm=False)
        return time.perf_counter() - start, answer.outputs[0].logprobs

    for line in sys.stdin:
        ids, tokens = json.loads(line)
        likeliest = {token: entry.logprob for token, entry in decode(ids, 1, 5)[1][0].items()}  # Caches the prompt.
        seconds = decode(ids, 1 + tokens)[0] - decode(ids, 1)[0]
        print("RESULT", json.dumps([seconds, likeliest]), flush=True)
