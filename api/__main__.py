"""`python -m polyvlm`, the form that `torchrun` and `accelerate launch` take."""

import sys

from polyvlm_command import main

if __name__ == "__main__":
    sys.exit(main())
