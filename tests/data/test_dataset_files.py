"""`read_dataset` on files as people save them."""

import base64
import json
import os
import pickle
import tracemalloc

import pytest

from polyvlm import InputError, read_dataset

from ..helpers import reply, user


def inline(size):
    return {"type": "image", "url": "data:image/png;base64," + base64.b64encode(os.urandom(size)).decode()}


# The long text spans several of the blocks in which a file is read, and U+2028 ends a line for `str.splitlines`.
EXAMPLES = [
    {"messages": [user(*parts), reply("Oui 👩‍🔬")]}
    for parts in (["Où?\u2028]"], [inline(300), "// 这个"], ["long é " * 20_000], [inline(90)])
]
LINES = "".join(json.dumps(example, ensure_ascii=False) + "\n" for example in EXAMPLES)
LIST = json.dumps(EXAMPLES, ensure_ascii=False, indent=1) + "\n"
FORMS = {
    "lines": LINES,
    "list": LIST,
    "minified": json.dumps(EXAMPLES, separators=(",", ":")),
    "indented objects": "\n".join(json.dumps(example, indent=2) for example in EXAMPLES),
    "crlf": LINES.replace("\n", "\r\n"),
    "cr": LIST.replace("\n", "\r"),
    "blank lines": "\n" + LINES.replace("\n", "\n \t\n\n"),
    "joined files": LINES.replace("\n", "\n\ufeff"),
    "commas": LINES.replace("\n", ",\n"),
    "trailing comma": LIST.replace("}\n]", "},\n]"),
    "comment and fence": f"// Made today\n```json\n{LIST}```\n",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "examples.json"


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(form, encoding, mark, path):
    path.write_bytes((mark + FORMS[form]).encode(encoding))
    assert list(read_dataset(path)) == EXAMPLES


def test_it_is_a_sequence_that_other_processes_can_take(path):
    path.write_text(LINES, "utf-8")
    examples = pickle.loads(pickle.dumps(read_dataset(path)))
    assert (len(examples), examples[-1], examples[1:3]) == (4, EXAMPLES[-1], EXAMPLES[1:3])


GOOD = json.dumps(EXAMPLES[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "examples.json is empty"),
        (b"[]", "examples.json is empty"),
        (f"{GOOD}\r\n{GOOD[:30]}\r\n{GOOD}\r\n", r"examples.json, line 2: this is not valid JSON"),
        (f'{GOOD}\n{{"messages": [\n{GOOD}\n{GOOD}\n{{\n', r"(?s)^2 of 5 examples.*line 2: .*line 5: "),
        (f"  {{oops\n  {GOOD}\n  {{}}", r"(?s)^2 of 3 examples.*line 1: .*line 3: "),
        (f"[\n{GOOD},\n{GOOD[:-1]}]", "examples.json, line 3: this is not valid JSON"),
        (f"[\n{GOOD},\n{GOOD}", "line 3: the list has no `]`"),
        (f"[{GOOD},\n\n{{}}]", r"examples.json, example 1 \(line 3\): it has no conversation"),
        (LINES + "{}", "line 5: it has no conversation"),
        ('{"messages": [1], "messages": [2]}', "line 1: one object has the key `messages` twice"),
        (f'{GOOD}\n{{"é": 1}}'.encode("cp1252"), "line 2: this is not text in UTF-8"),
        (GOOD.encode("utf-16")[:-1], "broken utf-16"),
        ("question,answer\nA,B\n", "line 1: this is not valid JSON"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_broken_file_is_named_with_the_line(content, cause, path):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=cause):
        read_dataset(path)


def test_inline_media_does_not_stay_in_memory(path):
    path.write_text(json.dumps([{"messages": [user(inline(100_000)), reply("A")]}] * 100, indent=1))
    tracemalloc.start()
    examples = read_dataset(path)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(examples), kept < 100_000, peak < path.stat().st_size / 4) == (100, True, True)


def test_a_file_that_changes_is_never_misread(path):
    path.write_text(LINES, "utf-8")
    examples = read_dataset(path)
    path.write_text(LINES.replace("Où", "Là"), "utf-8")
    assert examples[:2] == EXAMPLES[:2]
    path.write_text("\n" + LINES, "utf-8")
    with pytest.raises(InputError, match="line 2: the file has changed"):
        examples[1]
