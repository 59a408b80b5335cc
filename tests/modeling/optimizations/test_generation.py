import pytest
import torch
from transformers import CompileConfig

from ...helpers import GREEDY, assert_close, count_calls, user


@pytest.mark.parametrize("copies", [{"num_beams": 3}, {"num_return_sequences": 3, "do_sample": True}], ids=str)
def test_the_prompt_runs_once_for_all_beams_and_samples(tiny, copies):
    model, batch = tiny.load(), tiny.inputs(tiny.conversations()[:2])
    calls, results = count_calls(model.get_input_embeddings()), []
    for recorded in (False, True):  # Hidden states are wanted of every copy, so then each runs.
        torch.manual_seed(0)
        options = {"return_dict_in_generate": True, "output_logits": True, "output_hidden_states": recorded}
        results.append(model.generate(**batch, **GREEDY | copies, **options))
    assert [len(ids) for ids in calls] == [2] + [6] * 9
    assert_close(results[0].logits, results[1].logits)
    assert results[0].sequences.equal(results[1].sequences)


@pytest.mark.parametrize(
    "name", ["llava-onevision", "minicpm-v-2.0", "intern-s1-moe", "qwen2.5-omni", "deepseek-v4-vision"]
)
@pytest.mark.slow
def test_a_decoding_step_compiles_as_one_graph(checkpoints, name):
    tiny, graphs = checkpoints(name), []
    torch.compiler.reset()
    settings = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, inputs: graphs.append(graph) or graph)
    settings._compile_all_devices = True
    model = tiny.load(dtype=torch.bfloat16 if name == "llava-onevision" else torch.float32)
    batch = tiny.inputs([tiny.conversations()[0], [user("Hello")]])
    compiled = model.generate(**batch, **GREEDY, cache_implementation="static", compile_config=settings)
    # A sliding window counts its tokens in an integer, which the compiler takes for a constant at first.
    assert len(graphs) == 1 + bool(getattr(model.config, "sliding_window", None))
    assert compiled.equal(model.generate(**batch, **GREEDY, cache_implementation="static", disable_compile=True))
