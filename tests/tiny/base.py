"""What describes a tiny model, and the parts that families build theirs from."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


@dataclass(frozen=True)
class Tiny:
    name: str
    # Returns the content of an official `config.json`, and a processor.
    build: Callable
    # The token that ends a reply, and texts that must not act as control tokens in a message.
    end_token: str
    control_texts: tuple[str, ...]
    # The folder under `goldens/`, if there is one.
    golden: str | None
    # For each folder under `checkpoints/` that has a `tensors.txt`: the real config, a function that reads it
    # from `checkpoints/`, or None if the folder has it.
    real_configs: dict[str, dict | Callable | None] = field(default_factory=dict)
    hub_ids: tuple[str, ...] = ()
    # Returns contents of user messages that the suite's pictures and videos do not cover, such as sound.
    extra_contents: Callable = tuple
    # Whether the decoder needs the ids: then it takes no bare embeddings, and its vocabulary is fixed.
    routes_by_ids: bool = False
    # What the model writes between the generation prompt and its reply.
    reply_prefix: str = ""


def sizes(width, inner, layers, heads, **rest):
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(keys, (width, inner, layers, heads), strict=True)) | rest


def byte_level_tokenizer(special, ordinary=()):
    """Like Qwen's and Llama 3's. Two line breaks merge, so a token can straddle the start of a reply."""
    merges = [("Ċ", "Ċ"), ("h", "e"), ("t", "he"), ("Ġ", "the"), ("i", "s"), ("Ġ", "is"), ("<", "|")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(ordinary))
    return tokenizer


def sentencepiece_tokenizer(special):
    """Like Llama 2's: `<s>` first, and a space before each stretch of text."""
    merges = [("h", "e"), ("t", "he"), ("▁", "the"), (">", "A")]
    letters = [chr(code) for code in range(33, 127)]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *special])
    return tokenizer


@torch.no_grad()
def randomize(model, seed=0):
    """Weights at which every part shows in the logits, unlike the near-zero ones of a fresh model."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.copy_(noise * parameter[0].numel() ** -0.5)
        else:
            parameter.copy_(0.1 * noise + (name.endswith("weight") and "newline" not in name))
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):  # Each id's experts.
            buffer.copy_(
                torch.rand(len(buffer), model.config.n_routed_experts, generator=generator).topk(buffer.shape[1])[1]
            )
        elif "bias" in name:
            buffer.copy_(0.3 * torch.randn(buffer.shape, generator=generator))
    return model
