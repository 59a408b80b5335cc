"""transformers' model and config mixins on every family, beside its own class for the same architecture."""

from fnmatch import fnmatch

import pytest

from .model_testers import STOCK, build_test_class, our_subject
from .outcome import run_tests
from .page import counts, differences

pytestmark = pytest.mark.slow

FAMILIES = {
    "smolvlm": "SmolVLM",
    "llava-onevision": "LLaVA-OneVision",
    **{f"minicpm-v-{version}": f"MiniCPM-V {version}" for version in ("2.0", "2.5", "2.6", "4.0", "4.5")},
    "intern-s1-mini": "Intern-S1-mini",
    "intern-s1-moe": "Intern-S1",
    "qwen2.5-omni": "Qwen2.5-Omni",
    "deepseek-v4-vision": "DeepSeek-V4",
}
# Per row of the table in docs/transformers.md: patterns for the tiny models, and for the tests that it excludes.
EXCLUDED = {
    "Missing weights": {
        "*": ["test_can_init_all_missing_weights", "test_model_weights_reload_no_missing_tied_weights"],
        # Every model but the tiny OneVision, whose head is tied and so never missing.
        "[!l]*": ["test_correct_missing_keys", "test_base_model_prefix_loads_base_weights"],
    },
    "The official config layout": {
        "minicpm-*": ["test_config_from_and_save_pretrained_composite"],
        "qwen2.5-omni": ["test_config_from_and_save_pretrained_composite"],
        "deepseek-*": ["test_get_image_features_output_[02]*"],
    },
    "Several layouts of weights": {
        "minicpm-*": ["test_reverse_loading_mapping"],
        "qwen2.5-omni": ["test_reverse_loading_mapping"],
    },
    "A fixed vocabulary": {
        "deepseek-*": ["test_resize_embeddings_untied", "test_resize_*_post_init", "test_resize_tokens_embeddings"]
    },
    "Weights in float32": {"deepseek-*": ["test_keep_in_fp32_modules"]},
}


def patterns_for(name):
    groups = (group for by_model in EXCLUDED.values() for models, group in by_model.items() if fnmatch(name, models))
    return [pattern for group in groups for pattern in group]


@pytest.fixture
def run_mixins(common_tests, monkeypatch):
    modeling = common_tests("test_modeling_common")
    random_ids = modeling.ids_tensor
    # Random ids would include placeholders, with no media to fill them.
    monkeypatch.setattr(modeling, "ids_tensor", lambda shape, vocab_size: random_ids(shape, min(vocab_size, 256)))

    def run(subject):
        # The mixin passes over a class that is missing from these tables, which `register` does not extend.
        head, *backbones = (model_class.__name__ for model_class in subject.classes)
        for table, names in (("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", head), ("MODEL_MAPPING_NAMES", backbones)):
            monkeypatch.setattr(modeling, table, {**getattr(modeling, table), subject.config.model_type: names})
        return run_tests(build_test_class(common_tests, subject))

    return run


def test_each_exclusion_has_a_row_in_the_docs():
    assert EXCLUDED.keys() <= differences()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_and_config_mixins(name, run_mixins):
    subject = our_subject(name)
    ours, stock_cells, unfit_for_stock = run_mixins(subject), [""] * 4, set()
    if name in STOCK:
        stock = run_mixins(STOCK[name].subject(name, subject))
        stock_counts = (len(tests) for tests in (stock.passed, stock.failed, stock.skipped))
        stock_cells = [f"`{STOCK[name].classes[0]}`", *map(str, stock_counts)]
        unfit_for_stock = stock.failed.keys() | stock.skipped.keys()

    patterns = patterns_for(name)
    unexplained = [test for test in ours.failed.keys() - unfit_for_stock if not any(fnmatch(test, p) for p in patterns)]
    assert not unexplained, "\n".join(f"{test}\n{ours.failed[test]}" for test in unexplained)
    assert not [pattern for pattern in patterns if not any(fnmatch(test, pattern) for test in ours.failed)]
    our_cells = [str(len(tests)) for tests in (ours.passed, ours.failed, ours.skipped)]
    assert counts("Models and configs", FAMILIES[name]) == [*our_cells, *stock_cells]
