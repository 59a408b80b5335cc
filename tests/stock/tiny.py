"""Tiny random checkpoints on transformers' own classes, with the chat templates that TRL ships.

TRL has no template for five of the types. `minicpmv4_6` gets that of its successor, MiniCPM-V 4.7, and `internvl`,
`glm4v` and `llava` get the minimal ones below. `mistral3` gets that of Mistral Medium 3.5.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import distribution
from pathlib import Path

import torch
import transformers as hf
from tokenizers import processors

from ..tiny.base import byte_level_tokenizer, randomize, sentencepiece_tokenizer, sizes

WIDTH = 64
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TOKENS += ["<|video_pad|>"]
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
QWEN_STOPS = ["<|im_end|>", "<|endoftext|>"]

INTERNVL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ {'image': '<IMG_CONTEXT>\n', 'video': '<video>\n'}.get(p.type, p.text) }}{% endfor %}"
    "{% endif %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)
# As in the released one, nothing closes a turn. The model stops with `<|user|>`.
GLM_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>{{ '\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<|begin_of_%s|><|%s|><|end_of_%s|>' % ((p.type,) * 3) if p.type in ('image', 'video') "
    "else p.text }}{% endfor %}{% endif %}{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt else '' }}"
)
# As in LLaVA 1.5's, a message's images go first, and a reply is followed by a space and no end token.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role.upper() + ': ' if m.role != 'system' else '' }}"
    "{% for p in m.content if p.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text + ' ' }}{% endfor %}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
)


def trl_template(name):
    return Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")).read_text(encoding="utf-8")


def make_tokenizer(special, tags=(), adds_bos=False, media_tokens=None, **named):
    backend = byte_level_tokenizer(special, tags)
    if adds_bos:
        bos = named["bos_token"]
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return hf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=media_tokens or {}, **named)


def qwen_tokenizer(special=(), media_tokens=None):
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return make_tokenizer([*QWEN_TOKENS, *special], QWEN_TAGS, media_tokens=media_tokens, **named)


def llama_tokenizer(special):
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return hf.TokenizersBackend(tokenizer_object=sentencepiece_tokenizer(["<pad>", *special]), **named)


def decoder(tokenizer, layers=2, **rest):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return sizes(WIDTH, 96, layers, 4, num_key_value_heads=2, vocab_size=len(tokenizer), **ids) | rest


def token_ids(tokenizer, **tokens):
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}


def qwen_token_ids(tokenizer):
    ends = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    return token_ids(tokenizer, image="<|image_pad|>", video="<|video_pad|>", **ends)


def areas(most):
    return {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": most}}


def qwen_tower(**rest):
    widths = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": WIDTH}
    return widths | {"depth": 2, "num_heads": 2, "patch_size": 4} | rest


def mrope(*sections, **rest):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **rest}


def hybrid_decoder(tokenizer):
    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    return decoder(
        tokenizer,
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        rope_parameters=mrope(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5),
        linear_num_value_heads=4,
        **linear,
    )


def qwen3_processor(template):
    images, videos = hf.Qwen2VLImageProcessor(**areas(32 * 32)), hf.Qwen3VLVideoProcessor(**areas(4 * 24 * 24))
    return hf.Qwen3VLProcessor(images, qwen_tokenizer(), videos, trl_template(template))


def qwen3_vl():
    processor = qwen3_processor("qwen3_vl")
    config = hf.Qwen3VLConfig(
        text_config=decoder(processor.tokenizer, head_dim=16, rope_parameters=mrope(4, 2, 2, mrope_interleaved=True)),
        vision_config=qwen_tower(num_position_embeddings=16, deepstack_visual_indexes=[0]),
        **qwen_token_ids(processor.tokenizer),
    )
    return config, processor, QWEN_STOPS


def qwen3_5(template):
    processor = qwen3_processor(template)
    text, vision = hybrid_decoder(processor.tokenizer), qwen_tower(num_position_embeddings=16)
    config = hf.Qwen3_5Config(text_config=text, vision_config=vision, **qwen_token_ids(processor.tokenizer))
    return config, processor, QWEN_STOPS


def qwen2_5_vl():
    tokenizer = qwen_tokenizer()
    images, videos = hf.Qwen2VLImageProcessor(**areas(32 * 32)), hf.Qwen2VLVideoProcessor(**areas(24 * 24))
    config = hf.Qwen2_5_VLConfig(
        text_config=decoder(tokenizer, rope_parameters=mrope(4, 2, 2)),
        vision_config=qwen_tower(window_size=16, fullatt_block_indexes=[1]),
        **qwen_token_ids(tokenizer),
    )
    return config, hf.Qwen2_5_VLProcessor(images, tokenizer, videos, trl_template("qwen2_5_vl")), QWEN_STOPS


def glm4v():
    ends = {
        f"{kind}_{name}": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for name, word in (("start", "begin"), ("end", "end"))
    }
    roles = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    special = ["<|endoftext|>", "[gMASK]", "<sop>", *roles, *ends.values(), "<|image|>", "<|video|>"]
    tokenizer = make_tokenizer(special, QWEN_TAGS, eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    images, videos = hf.Glm4vImageProcessor(**areas(2 * 32 * 32)), hf.Glm4vVideoProcessor(**areas(4 * 24 * 24))
    config = hf.Glm4vConfig(
        text_config=decoder(tokenizer, rope_parameters=mrope(2, 1, 1, partial_rotary_factor=0.5)),
        vision_config=qwen_tower(image_size=16),
        **token_ids(tokenizer, image="<|image|>", video="<|video|>", **ends),
    )
    processor = hf.Glm4vProcessor(images, tokenizer, videos, GLM_TEMPLATE)
    return config, processor, ["<|endoftext|>", "<|user|>", "<|observation|>"]


def gemma_tokenizer(special, media_tokens):
    named = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    tokens = [*named.values(), *special, *media_tokens.values()]
    return make_tokenizer(tokens, adds_bos=True, media_tokens=media_tokens, padding_side="left", **named)


def gemma3():
    media = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = gemma_tokenizer(["<start_of_turn>", "<end_of_turn>"], media)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
    config = hf.Gemma3Config(
        text_config=decoder(tokenizer, head_dim=16, query_pre_attn_scalar=16, **layers),
        vision_config=sizes(32, 48, 2, 2, image_size=16, patch_size=4, vision_use_head=False),
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in media.items()},
    )
    images = hf.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    return config, hf.Gemma3Processor(images, tokenizer, trl_template("gemma3"), 4), ["<eos>", "<end_of_turn>"]


def gemma4(template, **text_options):
    media = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "boa": "<|audio>", "audio": "<|audio|>"}
    pairs = [token for name in ("turn", "channel", "tool", "tool_call", "tool_response") for token in _pair(name)]
    named = {f"{name}_token": token for name, token in media.items()} | {"eoa_token": "<audio|>"}
    tokenizer = gemma_tokenizer([*pairs, "<|think|>", '<|"|>', "<|video|>"], named)
    geometry = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(feature_size=16),
        hf.Gemma4ImageProcessor(max_soft_tokens=70, **geometry),
        tokenizer,
        hf.Gemma4VideoProcessor(num_frames=2, **geometry),
        trl_template(template),
    )
    text = decoder(tokenizer, head_dim=16, global_head_dim=16, final_logit_softcapping=8.0, sliding_window=24)
    text |= {"layer_types": ["sliding_attention", "full_attention"], "vocab_size_per_layer_input": len(tokenizer)}
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
    config = hf.Gemma4Config(
        text_config=text | text_options,
        vision_config=sizes(32, 48, 2, 2, num_key_value_heads=2, head_dim=16, position_embedding_size=256, **geometry),
        audio_config=audio | {"subsampling_conv_channels": [16, 4]},
        eoa_token_index=tokenizer.eoa_token_id,
        **token_ids(tokenizer, video="<|video|>", **media),
    )
    return config, processor, ["<eos>", "<turn|>", "<|tool_response>"]


def _pair(name):
    return f"<|{name}>", f"<{name}|>"


def internvl():
    media = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    tokenizer = qwen_tokenizer(media.values(), {f"{name}_token": token for name, token in media.items()})
    size = {"height": 16, "width": 16}
    images, videos = hf.GotOcr2ImageProcessor(size=size, max_patches=4), hf.InternVLVideoProcessor(size=size)
    config = hf.InternVLConfig(
        text_config=decoder(tokenizer, model_type="qwen2"),
        vision_config=sizes(32, 48, 2, 2, image_size=16, patch_size=4),
        image_seq_length=4,
        tie_word_embeddings=False,
        **token_ids(tokenizer, image="<IMG_CONTEXT>"),
    )
    return config, hf.InternVLProcessor(images, tokenizer, videos, 4, INTERNVL_TEMPLATE), QWEN_STOPS


def minicpmv4_6():
    media = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for name in ("image", "slice", "image_id"):
        media |= {f"{name}_start_token": f"<{name}>", f"{name}_end_token": f"</{name}>"}
    tokenizer = qwen_tokenizer(media.values(), media)
    geometry = {"patch_size": 4, "scale_resolution": 32}
    images = hf.MiniCPMV4_6ImageProcessor(max_slice_nums=4, **geometry)
    videos = hf.MiniCPMV4_6VideoProcessor(max_slice_nums=1, **geometry)
    config = hf.MiniCPMV4_6Config(
        text_config=hybrid_decoder(tokenizer) | {"model_type": "qwen3_5_text"},
        vision_config=sizes(16, 24, 2, 2, image_size=32, patch_size=4),
        insert_layer_id=0,
        image_size=32,
        **token_ids(tokenizer, image="<|image_pad|>", video="<|video_pad|>"),
    )
    return config, hf.MiniCPMV4_6Processor(images, videos, tokenizer, trl_template("minicpmv4_7")), QWEN_STOPS


def mistral3():
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    closed = ("INST", "SYSTEM_PROMPT", "MODEL_SETTINGS", "THINK", "AVAILABLE_TOOLS", "TOOL_RESULTS")
    special = [f"[{slash}{name}]" for name in closed for slash in ("", "/")]
    special += ["[TOOL_CALLS]", "[ARGS]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = make_tokenizer([*named.values(), *special], adds_bos=True, **named)
    config = hf.Mistral3Config(
        text_config=decoder(tokenizer, model_type="mistral", head_dim=16, sliding_window=None),
        vision_config=sizes(32, 48, 2, 2, model_type="pixtral", image_size=32, patch_size=4),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4)
    # The template's default system prompt would be some 2,000 of these tokens.
    template = "{%- if messages[0].role != 'system' %}{%- set messages = [{'role': 'system', 'content': 'Hi.'}] "
    template += "+ messages %}{%- endif %}" + trl_template("mistral_medium_3_5")
    return config, hf.PixtralProcessor(images, tokenizer, 4, 2, template), ["</s>"]


def lfm2_vl(template):
    named = {"pad_token": "<|pad|>", "bos_token": "<|startoftext|>", "eos_token": "<|im_end|>"}
    special = ["<|im_start|>", "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    special += [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    tokenizer = make_tokenizer([*named.values(), *special], QWEN_TAGS[:2], adds_bos=True, **named)
    images = hf.Lfm2VlImageProcessor(
        encoder_patch_size=4, tile_size=16, min_image_tokens=4, max_image_tokens=16, max_tiles=4
    )
    config = hf.Lfm2VlConfig(
        text_config=decoder(tokenizer, model_type="lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8),
        vision_config=sizes(32, 48, 2, 2, patch_size=4, num_patches=16, vision_use_head=False),
        projector_hidden_size=48,
        **token_ids(tokenizer, image="<image>"),
    )
    return config, hf.Lfm2VlProcessor(images, tokenizer, trl_template(template)), ["<|im_end|>"]


def _llava(config_class, processor_class, image_class, template, **grid):
    tokenizer = llama_tokenizer(["<image>"])
    images = image_class(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, **grid)
    config = config_class(
        text_config=decoder(tokenizer, model_type="llama"),
        vision_config=sizes(32, 48, 2, 2, model_type="clip_vision_model", image_size=16, patch_size=4),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=16,
        **grid,
    )
    return config, processor_class(images, tokenizer, 4, "default", template, num_additional_image_tokens=1), ["</s>"]


def llava():
    return _llava(hf.LlavaConfig, hf.LlavaProcessor, hf.LlavaImageProcessor, LLAVA_TEMPLATE)


def llava_next():
    classes = (hf.LlavaNextConfig, hf.LlavaNextProcessor, hf.LlavaNextImageProcessor)
    return _llava(*classes, trl_template("llava_next"), image_grid_pinpoints=[[16, 32], [32, 16], [16, 48]])


def idefics2():
    tokenizer = llama_tokenizer(["<fake_token_around_image>", "<image>", "<end_of_utterance>"])
    resampler = {"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 4, "resampler_head_dim": 8}
    config = hf.Idefics2Config(
        text_config=decoder(tokenizer, model_type="mistral", sliding_window=None),
        vision_config=sizes(32, 48, 2, 2, image_size=32, patch_size=4),
        perceiver_config=resampler | {"hidden_size": WIDTH},
        **token_ids(tokenizer, image="<image>"),
    )
    images = hf.Idefics2ImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
    return config, hf.Idefics2Processor(images, tokenizer, 4, trl_template("idefics2")), ["</s>", "<end_of_utterance>"]


# For each name, a function that gives the config, the processor and the tokens at which `generate` stops.
BUILDERS = {
    "qwen3_vl": qwen3_vl,
    "qwen3_5": partial(qwen3_5, "qwen3_5_nothink"),
    "qwen3_5-thinking": partial(qwen3_5, "qwen3_5_think"),
    "gemma3": gemma3,
    # Like E2B, with embeddings for each layer.
    "gemma4": partial(gemma4, "gemma4_v5", hidden_size_per_layer_input=8),
    # Like 31B, whose generation prompt has an empty thought channel and whose images attend both ways.
    "gemma4-channel": partial(
        gemma4, "gemma4_v10", hidden_size_per_layer_input=0, use_bidirectional_attention="vision"
    ),
    "internvl": internvl,
    "minicpmv4_6": minicpmv4_6,
    "qwen2_5_vl": qwen2_5_vl,
    "mistral3": mistral3,
    "lfm2_vl": partial(lfm2_vl, "lfm2_2_5_vl_v2"),
    "glm4v": glm4v,
    "llava": llava,
    "llava_next": llava_next,
    "idefics2": idefics2,
}
QUICK = ("qwen3_vl", "gemma4-channel")  # Tests on the others are slow.
WITH_VIDEO = [name for name in BUILDERS if name.startswith(("qwen", "gemma4", "internvl", "minicpm", "glm"))]


@dataclass
class StockCheckpoint:
    """A saved tiny model. `model` and `processor` are transformers' own, as a user without polyvlm has them."""

    name: str
    folder: Path

    @classmethod
    def build(cls, name, folder):
        config, processor, stop_tokens = BUILDERS[name]()
        model = randomize(hf.AutoModelForImageTextToText.from_config(config))
        if config.model_type == "gemma4":  # Its tied head would otherwise repeat the last token, whatever came before.
            model.get_decoder().norm.weight.data[::2] *= -1
        model.generation_config.eos_token_id = processor.tokenizer.convert_tokens_to_ids(stop_tokens)
        model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        return cls(name, folder)

    def load(self, **kwargs):
        """A model of its own, for a test that changes it."""
        return hf.AutoModelForImageTextToText.from_pretrained(self.folder, **{"dtype": torch.float32} | kwargs)

    @cached_property
    def model(self):
        return self.load()

    @cached_property
    def processor(self):
        return hf.AutoProcessor.from_pretrained(self.folder)

    def inputs(self, conversation, processor_kwargs=None, **kwargs):
        """What the stock processor makes of one conversation or a list of them, padded on the left."""
        options = {"padding": True, "padding_side": "left"} | (processor_kwargs or {})
        defaults = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(conversation, processor_kwargs=options, **defaults | kwargs)

    def generate(self, conversation, max_new_tokens=8, **kwargs):
        """The ids of the greedy reply from a plain `generate`. `kwargs` go to `inputs`."""
        inputs = self.inputs(conversation, **kwargs)
        output = self.model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens)
        return output[0, inputs["input_ids"].shape[1] :].tolist()
