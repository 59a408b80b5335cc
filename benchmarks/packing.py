"""The CPU time of a training step on rows of unequal length, padded and packed."""

import time
from collections.abc import Mapping

import torch
from transformers import AutoModelForCausalLM, BatchFeature

from polyvlm.configs.llava_onevision import LlavaOnevisionConfig
from polyvlm.training.collator import pack

LENGTHS = (1536, 768, 512, 384, 256, 256, 128, 128)
LABELLED = 32
DECODER = {
    "model_type": "qwen2",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


def seconds(model: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> float:
    """The least of three steps."""
    times = []
    for _ in range(3):
        start = time.process_time()
        model(**batch).loss.backward()
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlavaOnevisionConfig(text_config=DECODER, modalities=())).train()
    ids = torch.randint(4096, (len(LENGTHS), max(LENGTHS)))
    left = torch.tensor(LENGTHS)[:, None] - torch.arange(max(LENGTHS))
    labels = ids.masked_fill((left <= 0) | (left > LABELLED), -100)
    padded = {"input_ids": ids, "attention_mask": left > 0, "mm_token_type_ids": 0 * ids, "labels": labels}
    packed = pack(BatchFeature(padded))
    # The mask that transformers builds for such a row.
    whole = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool).tril() for length in LENGTHS))[None, None]
    batches = {"padded": padded, "packed": packed, "packed, with one mask": {**packed, "attention_mask": whole}}
    for name, batch in batches.items():
        print(f"{name}: {seconds(model, batch):.2f} s")


if __name__ == "__main__":
    main()
