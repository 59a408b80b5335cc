import io
import tempfile
from functools import cache, partial
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken
from transformers import GotOcr2ImageProcessor

from polyvlm.processors.intern_s1.processor import InternS1Processor
from polyvlm.processors.intern_s1.tokenizer import InternS1Tokenizer

from .base import Tiny, byte_level_tokenizer, sizes

# Only replies after the last user turn keep their reasoning.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.content is string %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}{% else %}"
    "{% for p in m.content %}{{ {'image': '<IMG_CONTEXT>', 'video': '<video>'}.get(p.type, p.text) }}"
    "{{ '' if loop.last else '\n' }}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' + ('' if enable_thinking is false else '<think>') }}"
    "{% endif %}"
)
# IUPAC has letters that byte-level BPE also uses for bytes.
CORPORA = {
    "SMILES": ["CC(=O)OC1=CC=CC=C1C(=O)O", "c1ccccc1N", "[Na+].[Cl-]"],
    "IUPAC": ["2-acetyloxybenzoic acid", "(±)-β-méthyl ethane"],
    "FASTA": ["MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"],
}
MEDIA_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}


@cache
def domain_model(domain):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPORA[domain]),
        model_writer=model,
        model_type="bpe",
        vocab_size=40,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def make_tokenizer():
    backend = byte_level_tokenizer([])
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    ordinary = ["<think>", "</think>", *(f"<|unused_{index}|>" for index in range(21))]
    added = [AddedToken(token, special=token in special, normalized=False) for token in special + ordinary]
    with tempfile.TemporaryDirectory() as folder:
        files = dict(zip(("vocab_file", "merges_file"), backend.model.save(folder), strict=True))
        for domain in CORPORA:
            files[f"{domain.lower()}_file"] = path = Path(folder, domain)
            path.write_bytes(domain_model(domain))
        return InternS1Tokenizer(
            added_tokens_decoder=dict(enumerate(added, start=backend.get_vocab_size())),
            eos_token="<|im_end|>",
            pad_token="<|endoftext|>",
            extra_special_tokens=["<|im_start|>"],
            model_specific_special_tokens=MEDIA_TOKENS,
            **files,
        )


def build(experts, tile=56, patch=14, tower=(), **overrides):
    tokenizer = make_tokenizer()
    text = sizes(32, 48, 2, 4, num_key_value_heads=2, head_dim=16, vocab_size=len(tokenizer) + 5, rope_theta=1000.0)
    text |= {"model_type": "qwen3", "eos_token_id": tokenizer.eos_token_id}
    vision = sizes(16, 24, 2, 2, image_size=[tile, tile], patch_size=[patch, patch], model_type="interns1_vision")
    if experts:
        text |= {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
        text["norm_topk_prob"] = True
        vision |= {"norm_type": "rms_norm", "use_qk_norm": True}
    config = {
        "architectures": ["InternS1ForConditionalGeneration"],
        "model_type": "interns1",
        "image_token_id": tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        "text_config": text,
        "vision_config": vision | {"attention_bias": not experts} | dict(tower),
    }
    images = GotOcr2ImageProcessor(size={"height": tile, "width": tile})
    return config | overrides, InternS1Processor(images, tokenizer, (tile // patch // 2) ** 2, TEMPLATE)


MODELS = [
    Tiny(
        name,
        partial(build, experts),
        end_token="<|im_end|>",
        control_texts=("<IMG_CONTEXT>", "<video>", "<img>", "<|im_end|>", "<|im_start|>"),
        golden=name,
        real_configs={checkpoint: None},
        hub_ids=(f"internlm/{checkpoint}",),
    )
    for name, experts, checkpoint in (("intern-s1-mini", False, "Intern-S1-mini"), ("intern-s1-moe", True, "Intern-S1"))
]
