"""Training the demo's model so that it still reads once it is loaded in 4 bits."""

from typing import Any

from transformers import TrainerCallback


class RoundEveryOtherStep(TrainerCallback):
    """Swaps the frozen weights under the adapters with their NF4 roundings after each step.

    A language model this small changes much under that rounding. An adapter that has met both forms works with both.
    """

    def __init__(self, model: Any) -> None:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        self.weights = [layer.base_layer.weight for layer in model.modules() if hasattr(layer, "lora_A")]
        self.exact = [weight.data for weight in self.weights]
        self.rounded = [dequantize_4bit(*quantize_4bit(weight, quant_type="nf4")) for weight in self.exact]

    def on_step_begin(self, arguments: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._use(self.rounded if state.global_step % 2 else self.exact)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._use(self.exact)

    def _use(self, values: list[Any]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.data = value
