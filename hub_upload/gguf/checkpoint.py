"""The merged checkpoint that llama.cpp's converter reads, with the task in the places where it looks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...processors.core.processor import MultimodalProcessor
from ...processors.stock.processor import StockProcessor
from ..engines import write_image_settings, write_stock_files
from ..json_files import read_object, write_object
from ..model_files import CONFIG, GENERATION_CONFIG, MODELFILE, TEMPLATES, find_files
from ..side_files import read_processor, scrub_configs, with_source_task, write_side_files
from ..source import SourceModel
from ..weights import WeightPlan
from .images import ImagePlan
from .prompts import end_of_turn, llama_cpp_template, modelfile


def write_processor(source: SourceModel, weights: WeightPlan, merged: Path) -> MultimodalProcessor:
    """Write the config and the processor's files, with the task's options for images, and return the processor."""
    write_side_files(source, weights.changed_config(), merged, with_code=False)
    saved = read_processor(merged, source.files.hub_id or source.files.folder)
    processor = with_source_task(saved, source)
    processor.task.save_pretrained(merged)
    if isinstance(processor, StockProcessor):
        write_stock_files(processor, merged)
    else:
        write_image_settings(processor, saved, merged)
    scrub_configs(merged, with_code=False)
    return processor


def write_task(
    processor: MultimodalProcessor, weights: WeightPlan, images: ImagePlan, merged: Path, draft: Path
) -> None:
    """Put the task where the converter reads it, and write the Modelfile."""
    config, generation = read_object(merged / CONFIG) | images.config, read_object(merged / GENERATION_CONFIG)
    if images.tile_size:
        config["vision_config"]["image_size"] = images.tile_size
        _cut_positions(weights, images.tile_size)
    write_object(merged / CONFIG, config)
    _update(merged / "preprocessor_config.json", images.settings)
    if nested := read_object(merged / "processor_config.json").get("image_processor"):
        _update(merged / "processor_config.json", {"image_processor": nested | images.settings})

    for name in find_files(merged, TEMPLATES):
        (merged / name).unlink()
    (merged / "chat_template.jinja").write_text(llama_cpp_template(processor), encoding="utf-8", newline="\n")
    stops, sampling = _stop_tokens(processor, weights, generation), _sampling(generation)
    _update(merged / "tokenizer_config.json", {"eos_token": end_of_turn(processor, stops)})
    write_object(merged / GENERATION_CONFIG, sampling | {"repetition_penalty": sampling["repeat_penalty"]})
    (draft / MODELFILE).write_text(modelfile(processor, stops, sampling), encoding="utf-8", newline="\n")


def _update(path: Path, values: dict[str, Any]) -> None:
    if content := read_object(path):
        write_object(path, content | values)


def _cut_positions(weights: WeightPlan, tile_size: int) -> None:
    """llama.cpp gives a tile's patches the rows of the position table in order, so it gets only those that are used."""
    modules = weights.model.named_modules()
    name, module = next((name, module) for name, module in modules if hasattr(module, "position_ids_for"))
    rows = module.position_ids_for(tile_size // weights.config.vision_config.patch_size)
    stored = next(stored for stored, slot in weights.slots.items() if slot.name == f"{name}.position_embedding.weight")
    table = weights.tensors[stored]
    weights.tensors[stored] = replace(table, shape=(len(rows), *table.shape[1:]), load=lambda: table.load()[rows])


def _stop_tokens(processor: MultimodalProcessor, weights: WeightPlan, generation: dict[str, Any]) -> list[str]:
    if isinstance(processor, StockProcessor):
        return processor.tokenizer.convert_ids_to_tokens(processor.stop_ids)
    ids = generation.get("eos_token_id") or []
    stated = processor.tokenizer.convert_ids_to_tokens(ids if isinstance(ids, list) else [ids])
    backbone: Any = weights.model.base_model
    return list(dict.fromkeys([*backbone.stop_tokens, *stated]))


def _sampling(generation: dict[str, Any]) -> dict[str, float]:
    """The checkpoint's way to choose tokens. Without these, llama.cpp and Ollama would sample in their own ways."""
    defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
    sampling = {
        name: default if generation.get(name) is None else generation[name] for name, default in defaults.items()
    }
    penalty = {"repeat_penalty": generation.get("repetition_penalty") or 1.0}
    return (sampling if generation.get("do_sample") else {"temperature": 0.0}) | penalty
