"""The entry point of the `polyvlm` program.

`import polyvlm` registers the families with transformers, which takes seconds. `--help` and a mistyped flag need none
of that, so this asks the package to wait until a command imports its work.
"""

import io
import os
import sys


def main() -> int:
    os.environ["POLYVLM_DEFER_IMPORT"] = "1"
    try:
        from polyvlm.cli.main import main as run_command
    finally:
        del os.environ["POLYVLM_DEFER_IMPORT"]  # Processes that the command starts import polyvlm as any program does.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot spell every prompt and reply.
        sys.stdout.reconfigure(errors="backslashreplace")
    return run_command()
