"""Intern-S1's tokenizer: the authors' ids, and properties over random text."""

import random
import re
import time
import unicodedata

import pytest
from transformers import AutoTokenizer

from polyvlm.processors.intern_s1.detection import _candidates, find_molecules, follows_smiles_rules

from ..helpers import read_json
from ..tiny.intern_s1 import make_tokenizer

FRAGMENTS = [
    *(f"<{slash}{name}>" for name in ("SMILES", "SELFIES", "IUPAC", "MOLFORMULA", "FASTA") for slash in ("", "/")),
    *("<SMILES_AUTO_DETECT>", "</FASTA_AUTO_DETECT>", "<|im_end|>", "<think>", "<img>", "<unk>", "<s>"),
    *("CC(=O)OC1=CC=CC=C1C(=O)O", "c1ccccc1", "[Na+]", "MKTAYIAKQRQISFVKSHFSRQLEERLG", "ethyl acid", "%12", "Cl"),
    *"[]()=.:1CcH \n\t\x00\u2581éβ±酸Ġ🙂\u0301",
]


@pytest.fixture(params=["intern-s1-mini", "intern-s1-moe"])
def golden(request, shared):
    return shared / "goldens" / request.param


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


def check_cases(tokenizer, golden, ids="ids"):
    for case in read_json(golden / "tokenizer_cases.json"):
        assert tokenizer(case["text"]).input_ids == case.get(ids, case["ids"]), case["text"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]
        assert tokenizer.decode(case["ids"], skip_special_tokens=True) == case["decoded_skip_special"]


@pytest.mark.parametrize("use_rdkit", [False, True])
def test_the_authors_ids_also_after_saving(golden, tmp_path, use_rdkit):
    """RDKit is installed here, and changes the ids only when it is asked for."""
    options = {"use_rdkit": True} if use_rdkit else {}
    loaded = AutoTokenizer.from_pretrained(golden / "checkpoint", trust_remote_code=True, **options)
    loaded.save_pretrained(tmp_path)
    for tokenizer in (loaded, AutoTokenizer.from_pretrained(tmp_path)):
        assert type(tokenizer).__name__ == "InternS1Tokenizer"
        assert tokenizer.get_vocab() == loaded.get_vocab()
        check_cases(tokenizer, golden, "ids_with_rdkit" if use_rdkit else "ids")
    for file in (golden / "checkpoint").glob("tokenizer_*.model"):
        assert (tmp_path / file.name).read_bytes() == file.read_bytes()


def test_every_id_has_one_token(golden):
    tokenizer = AutoTokenizer.from_pretrained(golden / "checkpoint")
    ids = list(range(len(tokenizer)))
    assert tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens(ids)) == ids
    assert (
        tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
        == read_json(golden / "checkpoint/config.json")["image_token_id"]
    )
    assert tokenizer.decode([len(tokenizer) + 1]) == ""
    tokenizer.add_tokens(["<new>"])
    assert tokenizer("<new>").input_ids == [len(ids)]


def test_batches_are_padded(tokenizer):
    texts = ["<SMILES>CCO</SMILES>", "A much longer text than that"]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    assert batch.input_ids[0][batch.attention_mask[0] == 1].tolist() == tokenizer(texts[0]).input_ids
    assert batch.input_ids[0, 0] == tokenizer.pad_token_id
    assert tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True) == texts


def check_round_trips(tokenizer):
    draw = random.Random(0)
    for _ in range(1500):
        text = "".join(draw.choices(FRAGMENTS, k=draw.randint(0, 12)))
        expected = re.sub("</?[A-Z]+_AUTO_DETECT>", "", unicodedata.normalize("NFC", text)).replace("\u2581", " ")
        assert tokenizer.decode(tokenizer(text).input_ids) == expected, text


def test_decoding_gives_the_text_back(tokenizer):
    check_round_trips(tokenizer)


def test_decoding_gives_the_text_back_with_the_goldens_vocabularies(golden):
    check_round_trips(AutoTokenizer.from_pretrained(golden / "checkpoint"))


def test_nothing_raises(tokenizer):
    draw = random.Random(1)
    for _ in range(300):
        noise = "".join(chr(draw.randrange(draw.choice([0x80, 0x3000, 0x110000]))) for _ in range(20))
        assert max(tokenizer(f"{draw.choice(FRAGMENTS)}{noise}\ud800").input_ids) < len(tokenizer)
        assert isinstance(tokenizer.decode(draw.choices(range(len(tokenizer) + 9), k=20)), str)


def test_open_tags_stand_in_for_the_text_before(tokenizer):
    draw = random.Random(2)
    for _ in range(500):
        before, after = ("".join(draw.choices(FRAGMENTS, k=6)) for _ in range(2))
        tails = [
            tokenizer.tokenize(f"{start}<video>{after}")[len(tokenizer.tokenize(start)) :]
            for start in (before, tokenizer.open_tags(before))
        ]
        assert tails[0] == tails[1], (before, after)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("see CC(=O)OCC(N)C.", "CC(=O)OCC(N)C"),
        ("=CCCCCCCCCC=:", "CCCCCCCCCC"),
        ("ClCCCCCCCC", None),  # Nine units.
        ("CCCCCCCCCCx", None),
        ("C1234567C1234567CC", None),  # Four letters.
        ("CCCCC=#CCCCC", None),
        ("CCCCCCCCCC-", None),
        ("CCCCC)C(CCCC", None),
        ("c1ccccc1cc", "c1ccccc1cc"),
        ("cccccccccc", None),
        ("C%12CCCC%12C", "C%12CCCC%12C"),
        ("C%12CCCC12CC", None),
        ("CCCCC[nH2+]CCCCC", "CCCCC[nH2+]CCCCC"),
        ("CCCCC[abc]CCCCC", None),
        ("CCCCC[N][abc]CCCCC", "CCCCC[N][abc]CCCCC"),  # Only the first bracket is looked at.
        ("CCCCC[1N2H3]CCCCC", None),
        ("CCCCC[+][(]CCCCC", None),
        ("CCCCC[N][(]CCCCC", "CCCCC[N][(]CCCCC"),
        ("CCCCC[[N]CCCCC", None),
        ("CCCCCKCCCCC", None),
    ],
)
def test_detection_rules(text, found):
    assert [text[start:end] for start, end in find_molecules(text, follows_smiles_rules)] == [found] * bool(found)


def test_candidates_are_those_of_the_plain_but_quadratic_pattern():
    unit = r"\[[^\]]+\]|Ca|Cl|Co|Cn|Na|No|[CNcno0-9().=:-]"
    pattern = re.compile(rf"(?![:.=])(?>{unit}){{10,}}(?<![:.=])")
    draw = random.Random(3)
    for _ in range(3000):
        text = "".join(draw.choices("CCCNcnola1()[].=:- ", k=40))
        assert list(_candidates(text)) == [match.span() for match in pattern.finditer(text)], text


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda n: "MKTAYIAKQR" * (n // 10),
        lambda n: "[" * n,
        lambda n: "[" * (n // 2) + "]" + "=" * (n // 2),
        lambda n: "C[N](" * (n // 5),
        lambda n: "<SMILES>" * (n // 8),
    ],
    ids=["protein", "brackets", "bonds", "molecule", "tags"],
)
def test_time_is_linear_up_to_a_megabyte(tokenizer, make):
    def seconds(size):
        started = time.process_time()
        tokenizer(make(size), verbose=False)
        return time.process_time() - started

    # Sixteen times the text would take 256 times as long if time were quadratic.
    assert seconds(2**20) < 64 * max(seconds(2**16), 0.02)
