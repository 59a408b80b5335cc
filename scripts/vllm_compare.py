"""Whether a running vLLM server answers a table of images as polyvlm does with the unmerged adapter.

python scripts/vllm_compare.py URL ADAPTER DATA PROMPT
"""

import base64
import sys
from pathlib import Path

import openai

import polyvlm
from polyvlm.data.checks import media_paths

TOKENS = 64


def main(url: str, adapter: str, data: str, prompt: str) -> int:
    examples = polyvlm.read_dataset(data, prompt=prompt, require_reply=False)
    ours = list(polyvlm.predict(*polyvlm.load(adapter, dtype="float32"), examples, max_new_tokens=TOKENS))
    client = openai.OpenAI(base_url=url, api_key="none")
    [name], same = [model.id for model in client.models.list()], 0
    for example, prediction in zip(examples, ours, strict=True):
        files = (base64.b64encode(Path(path).read_bytes()).decode() for path in media_paths(example))
        parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{file}"}} for file in files]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]
        answer = client.chat.completions.create(model=name, messages=messages, temperature=0, max_tokens=TOKENS)
        reply = answer.choices[0].message.content.removeprefix(" ")  # `predict` drops SmolVLM's first space.
        same += reply == prediction.text
        if reply != prediction.text:
            print(f"vLLM, from {answer.usage.prompt_tokens} tokens: {reply!r}\npolyvlm: {prediction.text!r}")
    print(f"{same} of {len(ours)} replies are the same.")
    return same < len(ours)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
