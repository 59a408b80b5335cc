"""A model that was changed after its first compiled call still gives the plain step's logits."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers import AttentionInterface
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, Qwen2RMSNorm

from ...helpers import GREEDY, assert_close, user
from .common import WITH_LOGITS, assert_equals_plain, compiled, kernel_runs, with_adapter

pytestmark = pytest.mark.usefixtures("needs_compiler")


@pytest.fixture
def inputs(onevision):
    return onevision.inputs([user("Hi")])


@pytest.fixture
def used(onevision, inputs, monkeypatch):
    """The parts of a model whose compiled step has run, and so has been compared with the plain one."""
    model = compiled(onevision.folder)
    assert_equals_plain(model, inputs)
    decoder = model.get_decoder()
    layer = decoder.layers[1]
    parts = {"model": model, "decoder": decoder, "layer": layer, "mlp": layer.mlp, "attention": layer.self_attn}
    return SimpleNamespace(**parts, patch=monkeypatch.setattr, set_item=monkeypatch.setitem)


def doubled(function):
    """With the name and module of `function`, as patches usually have."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def double(parts, owner, name="forward"):
    parts.patch(owner, name, doubled(getattr(owner, name)))


class ShiftedRMSNorm(Qwen2RMSNorm):
    def forward(self, hidden):
        return super().forward(hidden) + 1


class DoubledLinear(nn.Linear):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


class DoubledWeight(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return 2 * result if function is nn.functional.linear else result


def keep_neurons(mlp, neurons):
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight = nn.Parameter(layer.weight[neurons])
    mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight[:, neurons])


def keep_half_of_the_heads(parts):
    attention = parts.attention
    half = len(attention.q_proj.weight) // 2
    attention.q_proj.weight, attention.q_proj.bias = (nn.Parameter(old[:half]) for old in attention.q_proj.parameters())
    attention.o_proj.weight = nn.Parameter(attention.o_proj.weight[:, :half])
    attention.num_key_value_groups //= 2


def swap_layers(parts):
    layers = parts.decoder.layers
    layers[0], layers[1] = layers[1], layers[0]


def use_custom_attention(parts):
    parts.set_item(AttentionInterface._global_mapping, "doubled", doubled(modeling_qwen2.eager_attention_forward))
    parts.decoder.config._attn_implementation_internal = "doubled"


def with_lora(parts):
    """The LoRA layer of an adapter that has been compared too."""
    assert_equals_plain(with_adapter(parts.model), {"input_ids": torch.arange(5)[None]})
    return parts.mlp.up_proj


REFUSED = {
    "forward of an MLP": (lambda p: double(p, p.mlp), "`forward` of a Qwen2MLP was replaced"),
    "forward of an attention": (lambda p: double(p, p.attention), "`forward` of a Qwen2Attention"),
    "forward of a layer": (lambda p: double(p, p.layer), "`forward` of a Qwen2DecoderLayer"),
    "forward of a projection": (lambda p: double(p, p.mlp.up_proj), "`forward` of a Linear"),
    "forward of an activation": (lambda p: double(p, p.mlp.act_fn), "`forward` of a SiLU"),
    "forward of a norm": (lambda p: double(p, p.decoder.norm), "`forward` of a Qwen2RMSNorm"),
    "forward of the head": (lambda p: double(p, p.model.lm_head), "`forward` of a Linear"),
    "forward of the decoder": (lambda p: p.patch(p.decoder, "forward", functools.partial(p.decoder.forward)), "Model"),
    "forward of the model": (lambda p: p.patch(p.model, "forward", functools.partial(p.model.forward)), "CausalLM"),
    "forward of another instance": (lambda p: p.patch(p.mlp, "forward", p.decoder.layers[0].mlp.forward), "Qwen2MLP"),
    "forward of a class": (lambda p: double(p, Qwen2MLP), "`forward` of a Qwen2MLP"),
    "forward of another class": (lambda p: p.patch(Qwen2RMSNorm, "forward", nn.Identity.forward), "Qwen2RMSNorm"),
    "__call__ of a class": (lambda p: double(p, Qwen2MLP, "__call__"), "`__call__` of a Qwen2MLP"),
    "rotation": (lambda p: double(p, modeling_qwen2, "rotate_half"), "custom `rotate_half`"),
    "attention function": (use_custom_attention, "custom `doubled`"),
    "wrapped MLP": (lambda p: p.patch(p.layer, "mlp", nn.Sequential(p.mlp, nn.Tanh())), "Sequential"),
    "wrapped head": (lambda p: p.patch(p.model, "lm_head", nn.Sequential(p.model.lm_head, nn.Tanh())), "Sequential"),
    "activation": (lambda p: p.patch(p.mlp, "act_fn", nn.GELU()), "GELU"),
    "subclass of a norm": (lambda p: p.patch(p.decoder.norm, "__class__", ShiftedRMSNorm), "ShiftedRMSNorm"),
    "subclass of Linear": (lambda p: p.patch(p.mlp.up_proj, "__class__", DoubledLinear), "DoubledLinear"),
    "tensor subclass": (lambda p: p.patch(p.mlp.up_proj, "weight", DoubledWeight(p.mlp.up_proj.weight.data)), "format"),
    "parametrization": (
        lambda p: parametrize.register_parametrization(p.mlp.up_proj, "weight", nn.Tanh()),
        "Parametri",
    ),
    "pruning by a mask": (lambda p: prune.l1_unstructured(p.mlp.up_proj, "weight", 0.5), "hooks"),
    "hook": (lambda p: p.mlp.register_forward_hook(lambda module, args, output: output + 1), "hooks"),
    "pruned heads": (keep_half_of_the_heads, "other heads"),
    "weight that broadcasts": (lambda p: p.patch(p.decoder.norm, "weight", nn.Parameter(torch.ones(1))), "shape"),
    "swapped layers": (swap_layers, "another index"),
    "fewer layers in the config": (lambda p: p.patch(p.decoder.config, "num_hidden_layers", 1), "config says 1"),
    "forward of a LoRA layer": (lambda p: double(p, with_lora(p)), "`forward` of a Linear"),
    "forward of a LoRA matrix": (lambda p: double(p, with_lora(p).lora_B.default), "`forward` of a Linear"),
    "LoRA's dropout": (lambda p: with_lora(p).lora_dropout.update({"default": nn.Tanh()}), "Tanh"),
}
FOLLOWED = {
    "narrower MLP": lambda p: keep_neurons(p.decoder.layers[0].mlp, [0, 5, 7]),
    "wider MLP": lambda p: keep_neurons(p.mlp, list(range(p.mlp.intermediate_size)) * 9),
    "edited weight": lambda p: p.mlp.up_proj.weight.data.mul_(3),
    "transposed storage": lambda p: p.patch(
        p.mlp.up_proj, "weight", nn.Parameter(p.mlp.up_proj.weight.T.contiguous().T)
    ),
    "new bias": lambda p: p.patch(p.mlp.down_proj, "bias", nn.Parameter(torch.randn(p.mlp.hidden_size))),
    "attention scaling": lambda p: p.patch(p.attention, "scaling", 2.0),
    "epsilon": lambda p: p.patch(p.decoder.norm, "variance_epsilon", 1.0),
    "embeddings": lambda p: double(p, p.decoder.embed_tokens),
    "rotary tables": lambda p: double(p, p.decoder.rotary_emb),
    "attribute of another family": lambda p: vars(p.layer).update(residual_multiplier=3),
    "restored forward": lambda p: p.patch(p.mlp, "forward", p.mlp.forward),
    "eager attention": lambda p: p.model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize(("change", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_change_that_the_kernel_would_miss_runs_the_plain_way(used, inputs, change, cause):
    change(used)
    with pytest.warns(UserWarning, match=f"without its compiled step: .*{cause}"):
        assert_equals_plain(used.model, inputs, uses_kernel=False)


@pytest.mark.filterwarnings("error:The model decodes")
@pytest.mark.parametrize("change", FOLLOWED.values(), ids=FOLLOWED)
def test_the_kernel_follows_a_change_of_weights_or_settings(used, inputs, change):
    change(used)
    assert_equals_plain(used.model, inputs)


def test_a_cache_that_is_edited_between_steps(used, inputs):
    def generate(**options):
        cache = used.model.generate(**inputs, **WITH_LOGITS | {"max_new_tokens": 1, "min_new_tokens": 1}).cache
        cache.crop(-1)

        def edit(ids, scores):
            cache.layers[1].values = 2 * cache.layers[1].values
            return scores

        return used.model.generate(**inputs, **WITH_LOGITS, cache=cache, logits_processor=[edit], **options).logits

    assert_close(generate(), generate(disable_compile=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_comparison_catches_what_no_check_sees(onevision, inputs, monkeypatch, dtype):
    model = compiled(onevision.folder, dtype=dtype)
    monkeypatch.setattr(nn.functional, "silu", lambda gates: 5 * gates.cos())
    expected = model.generate(**inputs, **WITH_LOGITS, disable_compile=True)
    for _ in range(2):
        with pytest.warns(UserWarning, match="differ from the plain step's"), kernel_runs() as runs:
            actual = model.generate(**inputs, **WITH_LOGITS)
        assert runs.call_count == 1
        assert_close(actual.logits, expected.logits)


def test_a_token_that_the_head_bans_passes_the_comparison(used, inputs):
    head = used.model.lm_head
    head.bias = nn.Parameter(torch.zeros(head.out_features).index_fill(0, torch.tensor(3), -torch.inf))
    assert_equals_plain(used.model, inputs)


def test_the_plain_step_is_compared_once_for_each_layout(onevision, inputs, monkeypatch):
    model, passes = compiled(onevision.folder), []
    take_media = model.base_model.take_media
    monkeypatch.setattr(model.base_model, "take_media", lambda kwargs: passes.append(1) or take_media(kwargs))

    def count_passes():
        passes.clear()
        model.generate(**inputs, **GREEDY)
        return len(passes)

    first, second = count_passes(), count_passes()
    with_adapter(model)
    assert (second, count_passes(), count_passes()) == (first - 1, first, first - 1)
