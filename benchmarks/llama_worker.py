"""Runs beside `llama-cpp-python`, `gguf` and `safetensors`, and answers the requests of `peers.py`."""

import json
import sys
import time
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np
from safetensors.numpy import load_file

CONTEXT = 2048


def write_gguf(folder: Path, path: Path) -> None:
    """The float32 checkpoint of a Llama or Qwen2, without a tokenizer."""
    config = json.loads((folder / "config.json").read_text())
    kind, heads, key_heads = config["model_type"], config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, kind)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbours, not halves.
            halves = weight.reshape(heads if "q_proj" in name else key_heads, 2, -1, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path, kind: str, threads: int) -> None:
    whole, path = folder / "F32.gguf", folder / f"{kind}.gguf"
    if not whole.exists():
        write_gguf(folder, whole)
    rounding = llama.llama_model_quantize_default_params()
    rounding.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    llama.llama_model_quantize(bytes(whole), bytes(path), rounding)
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, threads, threads
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def logits_after(ids: list[int]) -> np.ndarray:
        tokens = (llama.llama_token * len(ids))(*ids)  # The batch only points to it.
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
            sys.exit("llama.cpp has failed.")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))

    for number, line in enumerate(sys.stdin):
        ids, tokens = json.loads(line)
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, len(ids) - 1, -1)
        logits = logits_after(ids[-1:] if number else ids)
        total = np.logaddexp.reduce(logits.astype(float))
        likeliest = {int(token): float(logits[token] - total) for token in logits.argsort()[-5:]}
        start = time.perf_counter()
        for _ in range(tokens):
            logits = logits_after([int(logits.argmax())])
        print("RESULT", json.dumps([time.perf_counter() - start, likeliest]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
