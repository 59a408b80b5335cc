"""The accuracy of the demo's model as it is, in 8 bits and in 4. Pass the folder that `polyvlm demo` wrote."""

import sys

from polyvlm.cli.demo import TRAINING_DIGITS, _measure
from polyvlm.cli.digits import load_digits
from polyvlm.cli.loading import Quantization, load_model, load_processor


def main(folder: str) -> None:
    processor, digits = load_processor(folder), load_digits()[TRAINING_DIGITS:]
    for quantize in (None, *Quantization):
        print(f"{quantize or 'unquantized'}:")
        _measure(load_model(folder, "auto", quantize), processor, digits, "after")


if __name__ == "__main__":
    main(sys.argv[1])
