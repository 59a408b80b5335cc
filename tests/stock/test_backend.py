"""The parts, the loss and the checks of transformers' own classes."""

import copy
import pickle
from functools import wraps

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

import polyvlm
from polyvlm import Chat, ChatCollator, InputError
from polyvlm.modeling.backends.choice import backend_of, empty_model
from polyvlm.processors.conversion import as_multimodal
from polyvlm.utils.defaults import PARTS

from ..helpers import assert_close, count_calls, image, reply, user
from ..tiny.base import randomize
from .tiny import decoder, qwen3_vl

CONNECTORS = {
    "qwen3_vl": ["visual.merger", "visual.deepstack_merger_list"],
    "qwen3_5": ["visual.merger"],
    "qwen2_5_vl": ["visual.merger"],
    "glm4v": ["visual.merger", "visual.downsample"],
    "gemma4": ["embed_vision", "embed_audio"],
    "minicpmv4_6": ["merger"],
    "idefics2": ["connector"],
}
EXAMPLES = [
    {"messages": [user(image(90, 60, 1), "What is this?"), reply("A pattern of colours.")]},
    {"messages": [user("Just text."), reply("Yes.")]},
    {"messages": [user(image(40, 70, 2), "And this?"), reply("No."), user(image(30, 30, 3), "Or?"), reply("Maybe.")]},
]


def shown(model, processor, modalities=("image",)):
    """The shortcuts that `model` gets."""
    backend, processor = backend_of(model), as_multimodal(processor)
    results = {
        "head": backend.selects_labels(),
        "features": backend.feature_inputs(processor, modalities),
        "batches": backend.takes_batches(processor, modalities),
        "cache": backend.reuses_cache(processor, modalities),
    }
    return {name for name, result in results.items() if result}


ALL = {"head", "features", "batches", "cache"}


def mixture():
    config, processor, _ = qwen3_vl()
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.5}
    text = decoder(processor.tokenizer, head_dim=16, rope_parameters=config.text_config.rope_parameters, **experts)
    ids = {name: value for name, value in vars(config).items() if name.endswith("_token_id")}
    vision = {name: value for name, value in config.vision_config.to_dict().items() if name != "model_type"}
    config = hf.Qwen3VLMoeConfig(text_config=text | {"output_router_logits": True}, vision_config=vision, **ids)
    return randomize(hf.Qwen3VLMoeForConditionalGeneration(config)).eval(), processor


def test_parts_are_found_without_weights(stock):
    backend = backend_of(empty_model(stock.model.config))
    connector = CONNECTORS.get(stock.model.config.model_type, ["multi_modal_projector"])
    assert backend.parts["connector"] == [f"model.{name}" for name in connector]
    assert set(as_multimodal(stock.processor).markers) <= set(backend.modalities)
    assert ("audio" in backend.modalities) == ("audio" in backend.parts) == stock.name.startswith("gemma4")

    parts = backend.part_of_each_weight(head="head")
    assert set(parts) == set(backend.model.parameters())
    targets = {part: backend.lora_targets(part) for part in PARTS}
    assert all(parts[layer.weight] == part for part in PARTS for layer in targets[part])
    linear = {module for module in backend.model.modules() if isinstance(module, torch.nn.Linear)}
    assert set().union(*targets.values()) == linear - {backend.model.lm_head}


def test_other_models_are_refused_by_name():
    with torch.device("meta"):
        text_only = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1))
        two_sided = hf.BartForConditionalGeneration(hf.BartConfig(encoder_layers=1, decoder_layers=1))
    for model, cause in ((text_only, "text-only"), (two_sided, "encoder-decoder"), (text_only.model, "not generate")):
        with pytest.raises(InputError, match=f"{type(model).__name__} .*{cause}"):
            backend_of(model)


# The loss.


def assert_own_loss(model, processor):
    """Two batches under accumulation give the model's own losses, each with its share of the labels."""
    backend, collator = backend_of(model), ChatCollator(processor)
    batches = [collator(EXAMPLES[:2]), collator(EXAMPLES[2:])]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    expected = sum(model(**batch).loss * count / sum(counts) for batch, count in zip(batches, counts, strict=True))
    assert backend.selects_labels()

    states = []
    backend.model.lm_head.register_forward_hook(lambda _, args, output: states.append(args[0].shape[:2]))
    loss = sum(backend.loss(model, **batch, num_items_in_batch=sum(counts)).loss for batch in batches)
    assert states == [(1, count + 1) for count in counts]
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, weights, materialize_grads=True) for value in (loss, expected)))


def test_the_loss_is_the_models_own_with_the_head_on_labels_only(stock):
    model = stock.load()
    model.config.get_text_config().final_logit_softcapping = 2.0  # Gemma 4 applies it, and Gemma 3 does not.
    assert_own_loss(model.train(), stock.processor)


@pytest.mark.slow
def test_a_mixture_keeps_its_auxiliary_loss_and_takes_adapters_on_its_experts():
    model, processor = mixture()
    backend = backend_of(model)
    assert backend.lora_targets("experts") == [layer.mlp.experts for layer in model.get_decoder().layers]
    assert model(**ChatCollator(processor)(EXAMPLES)).aux_loss > 0
    names = [name for name, module in model.named_modules() if module in backend.lora_targets("language")]
    adapted = get_peft_model(model, LoraConfig(target_modules=names, init_lora_weights=False, task_type="CAUSAL_LM"))
    assert len(backend_of(adapted).lora_targets("language")) == len(names)
    assert_own_loss(adapted.train(), processor)


# The checks.


@pytest.mark.slow
def test_every_shortcut_is_shown_for_each_modality(stock):
    for modality in as_multimodal(stock.processor).markers:
        assert shown(stock.model, stock.processor, [modality]) == ALL - ({"features"} if modality == "audio" else set())


def test_checks_run_once_and_leave_nothing_behind(stock_checkpoints):
    stock = stock_checkpoints("qwen3_vl")
    model = stock.load().train()

    def state():
        return [(module.training, set(vars(module)), len(module._forward_hooks)) for module in model.modules()]

    model(**stock.inputs([user(image(90, 60), "Hi.")]))
    before, deltas, random = state(), model.model.rope_deltas, torch.get_rng_state()
    assert shown(model, stock.processor) == ALL
    assert state() == before
    assert model.model.rope_deltas is deltas
    assert torch.get_rng_state().equal(random)
    assert not model.lm_head._forward_pre_hooks
    assert all(weight.grad is None for weight in model.parameters())
    pickle.dumps(copy.deepcopy(model))
    calls = count_calls(model.get_decoder())
    assert shown(model, stock.processor) == ALL
    assert not calls


Qwen = hf.Qwen3VLForConditionalGeneration


class MixesPositions(Qwen):
    """Its loss also has a term over the logits of all positions."""

    @wraps(Qwen.forward)
    def forward(self, **inputs):
        output = super().forward(**inputs)
        if output.loss is not None:
            output.loss = output.loss + output.logits.float().logsumexp(-1).sum() / 10
        return output


class ComparesImages(Qwen):
    """An image's features depend on those that are encoded with it."""

    def __init__(self, config):
        super().__init__(config)
        self.model.visual.merger.register_forward_hook(lambda _module, _args, features: features + features.flip(0))


class IgnoresPadding(Qwen):
    @wraps(Qwen.forward)
    def forward(self, **inputs):
        return super().forward(**inputs | {"attention_mask": None})


class RestartsPositions(Qwen):
    """It counts the tokens of each prompt from 0, whatever its cache holds."""

    @wraps(Qwen.forward)
    def forward(self, position_ids=None, **inputs):
        if position_ids is not None and inputs["input_ids"].shape[1] > 1:
            position_ids = position_ids - position_ids[..., :1]
        return super().forward(position_ids=position_ids, **inputs)


ODD = {
    MixesPositions: {"head"},
    ComparesImages: {"features", "batches", "cache"},
    IgnoresPadding: {"batches"},
    RestartsPositions: {"cache"},
}
BNB = {"llm_int8_skip_modules": ["model.visual", "lm_head"]}
LOADS = {
    "float32": {"dtype": torch.float32},
    "bfloat16": {"dtype": torch.bfloat16},
    "4bit": {"dtype": torch.bfloat16, "quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True, **BNB)},
    "8bit": {"dtype": torch.float32, "quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True, **BNB)},
}


@pytest.mark.parametrize("precision", [pytest.param(p, marks=[pytest.mark.slow] * (p != "float32")) for p in LOADS])
@pytest.mark.parametrize("odd", ODD, ids=lambda odd: odd.__name__)
def test_an_odd_model_fails_just_the_checks_that_it_breaks(stock_checkpoints, odd, precision):
    stock = stock_checkpoints("qwen3_vl")
    model = odd.from_pretrained(stock.folder, **LOADS[precision])
    with pytest.warns(UserWarning, match=f"failed a check on this {odd.__name__} .it gave other results"):
        assert shown(model, stock.processor) == ALL - ODD[odd]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "4bit"}, {"quantize": "8bit"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "gemma4", "internvl"])
def test_rounding_fails_no_check(stock_checkpoints, name, options):
    assert shown(*polyvlm.load(stock_checkpoints(name).folder, **options)) == ALL


@pytest.mark.filterwarnings("ignore:.*failed a check")
@pytest.mark.parametrize("odd", ODD, ids=lambda odd: odd.__name__)
def test_an_odd_model_gets_its_own_results_the_plain_way(stock_checkpoints, odd):
    stock = stock_checkpoints("qwen3_vl")
    model, chats = odd.from_pretrained(stock.folder), [example["messages"][:-1] for example in EXAMPLES]

    def plain(messages):
        ids = model.generate(**(inputs := stock.inputs(messages)), do_sample=False, max_new_tokens=4)
        return as_multimodal(stock.processor).text_encoder().decode_reply(ids[0, inputs.input_ids.shape[1] :].tolist())

    predictions = polyvlm.predict(model, stock.processor, chats, max_new_tokens=4)
    assert [prediction.text for prediction in predictions] == list(map(plain, chats))
    chat = Chat(model, stock.processor)
    for seed in range(2):
        assert chat.send(user(image(50, 40, seed), "And?")["content"], max_new_tokens=4) == plain(chat.messages[:-1])
    batch = ChatCollator(stock.processor)(EXAMPLES)
    assert_close(backend_of(model).loss(model, **batch).loss, model(**batch).loss)
