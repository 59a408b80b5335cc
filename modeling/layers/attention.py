"""Giving one model's attention layers another function behind the name "sdpa"."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig


class ConfigView:
    """A config as an attention layer sees it: where that says "sdpa", this names another registered function.

    The config itself must go on saying "sdpa", since transformers chooses masks and caches by that name.
    """

    def __init__(self, config: PreTrainedConfig, sdpa: str) -> None:
        self.config, self.sdpa = config, sdpa

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "config":  # Copying asks for these before there is a config.
            raise AttributeError(name)
        return getattr(self.config, name)

    @property
    def _attn_implementation(self) -> str | None:
        name = self.config._attn_implementation
        return self.sdpa if name == "sdpa" else name


def route_sdpa(module: nn.Module, sdpa: str) -> None:
    """Give `module` the function `sdpa`, if it is an attention layer that has none of ours yet."""
    if hasattr(module, "is_causal") and isinstance(config := getattr(module, "config", None), PreTrainedConfig):
        vars(module)["config"] = ConfigView(config, sdpa)
