"""Runs in vLLM's environment. For each request it decodes, and prints the first step's five largest probabilities."""

import json
import math
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    engine = LLM(
        sys.argv[1], skip_tokenizer_init=True, max_model_len=2048, enable_prefix_caching=True, enforce_eager=True
    )
    for line in sys.stdin:
        request = json.loads(line)
        settings = SamplingParams(
            temperature=0, max_tokens=request["tokens"], ignore_eos=True, logprobs=5, detokenize=False
        )
        [answer] = engine.generate({"prompt_token_ids": request["ids"]}, settings, use_tqdm=False)
        chances = sorted((math.exp(entry.logprob) for entry in answer.outputs[0].logprobs[0].values()), reverse=True)
        print("RESULT", json.dumps(chances[:5]), flush=True)
