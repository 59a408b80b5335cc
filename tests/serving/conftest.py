import pytest
import torch
from peft import get_peft_model

import polyvlm


@pytest.fixture
def adapter(minicpm, tmp_path):
    torch.manual_seed(0)
    model = minicpm.load()
    config = polyvlm.lora_config(model, ("language", "vision"), init_lora_weights=False, lora_alpha=99)
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"
