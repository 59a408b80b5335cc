"""Trying a grammar in a process of its own, before llguidance gets it in this one.

Some schemas overflow llguidance's stack, which ends the process, and others keep it busy for hours. No count of their
parts tells which. The trial runs this file as a script, so it imports nothing from polyvlm and starts quickly.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

_MOST_CHARACTERS = 1_000_000
_CPU_SECONDS = 2
_WALL_SECONDS = 60  # For systems that cannot limit a process's CPU time.
_STACK_BYTES = 2 * 2**20  # Less than the threads have that compile the grammar later.
_TOO_COMPLEX = "it is too large or too complex, as with thousands of properties, patterns or nested `$ref`s"
_LONGEST_CAUSE = 300
# The keywords whose value maps names to schemas, and those whose value is a schema or a list of schemas.
_NAMED = ("properties", "$defs", "definitions", "patternProperties")
_UNNAMED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def find_problem(grammar: str, schemas: Mapping[str, object]) -> str | None:
    """Why `grammar` cannot be enforced, or None. `schemas` are those in it, by the names that a message gives them."""
    if len(grammar) > _MOST_CHARACTERS:
        return f"it has more than {_MOST_CHARACTERS:,} characters"
    return _trial(json.dumps([grammar, schemas]))


@lru_cache(maxsize=32)
def _trial(arguments: str) -> str | None:
    command = [sys.executable, "-P", __file__]
    try:
        process = subprocess.run(command, input=arguments.encode(), capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return _TOO_COMPLEX
    if process.returncode == 1:  # Python's own status for an exception.
        raise RuntimeError(f"the trial of a schema failed: {process.stderr.decode(errors='replace')[-1000:]}")
    return _TOO_COMPLEX if process.returncode else json.loads(process.stdout)


def _problem_of(grammar: str, schemas: Mapping[str, object]) -> str | None:
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {grammar}", log_level=0)
    matcher.compute_logit_bias()
    if not matcher.is_error():
        return None
    cause = _cause(matcher.get_error())
    for name, schema in schemas.items():
        for path, part in _parts(schema, (name,) if name else ()):
            if path and _cause(LLMatcher.validate_grammar(f"start: %json {json.dumps(part)}")) == cause:
                return f"in `{'.'.join(path)[:_LONGEST_CAUSE]}`: {cause}"
    return cause


def _parts(schema: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, object]]]:
    """Each schema within `schema` without those within it, and the names of the fields that lead there."""
    if not isinstance(schema, dict):
        return
    part = {key: value for key, value in schema.items() if key not in (*_NAMED, *_UNNAMED, "$ref")}
    named = {key: schema[key] for key in _NAMED if isinstance(schema.get(key), dict)}
    yield path, part | {"patternProperties": dict.fromkeys(named.get("patternProperties", ()), True)}
    for children in named.values():
        for name, child in children.items():
            yield from _parts(child, (*path, name))
    for children in map(schema.get, _UNNAMED):
        for child in children if isinstance(children, list) else [children]:
            yield from _parts(child, path)


def _cause(error: str) -> str:
    """llguidance's message on one line, without the grammar and the state that it quotes."""
    cause = error.partition("\n   1 | ")[0].partition("\n<state>")[0].split("schema: ", 1)[-1]
    cause = cause.partition("\n  while processing")[0]
    if cause.startswith("regex parse error:"):
        pattern, reason = cause.splitlines()[1].strip(), cause.rpartition("error: ")[2]
        cause = f"the pattern /{pattern[:100]}/ is refused: {reason}"
    return " ".join(cause.replace("NoExtensionBias", "no JSON follows it").split())[:_LONGEST_CAUSE]


def _main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        print(json.dumps(thread.submit(_problem_of, *json.load(sys.stdin)).result()))


if __name__ == "__main__":
    _main()
