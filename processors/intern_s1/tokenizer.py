"""Intern-S1's tokenizer: Qwen's byte-level BPE, with vocabularies of their own for molecules and proteins."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PythonBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from ..core.marks import any_of
from .detection import find_molecules, find_proteins, follows_smiles_rules, parses_with_rdkit

# The ids run: BPE, Qwen3's added tokens, then each domain's pieces followed by its tags.
_QWEN_ADDED_TOKENS = 26
_DOMAIN_TAGS = {"SMILES": ("SMILES", "SELFIES"), "IUPAC": ("IUPAC",), "FASTA": ()}

_TAG_DOMAINS = {name: domain for domain, names in _DOMAIN_TAGS.items() for name in names}
_MARKER_DOMAINS = {"SMILES_AUTO_DETECT": "SMILES", "FASTA_AUTO_DETECT": "FASTA"}  # These give no token.
_FORMULA = "MOLFORMULA"  # It is spelled out, and only turns detection off.
_SWITCHES = {f"<{slash}{name}>": name for name in (*_TAG_DOMAINS, *_MARKER_DOMAINS, _FORMULA) for slash in ("", "/")}
_ANY_SWITCH = any_of(_SWITCHES)

_SPACE = "\u2581"  # As SentencePiece writes it.
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class _Scope:
    """Which tags are open. Any closing tag closes the innermost one, whatever their names."""

    domains: list[str] = field(default_factory=list)
    depth: int = 0  # Detection runs at 0 only.

    def switch(self, tag: str) -> None:
        name, closing = _SWITCHES[tag], tag.startswith("</")
        if name not in _MARKER_DOMAINS:
            self.depth = max(0, self.depth + (-1 if closing else 1))
        if name != _FORMULA and closing:
            del self.domains[-1:]
        elif name != _FORMULA:
            self.domains.append((_TAG_DOMAINS | _MARKER_DOMAINS)[name])

    def as_text(self) -> str:
        tags = "".join(f"<{name}>" if name == "IUPAC" else f"<{name}_AUTO_DETECT>" for name in self.domains)
        lacking = self.depth - self.domains.count("IUPAC")
        return tags + (f"<{_FORMULA}>" * lacking if lacking > 0 else f"</{_FORMULA}>" * -lacking)


class InternS1Tokenizer(PythonBackend):
    """Text between domain tags, and detected SMILES and protein sequences, take the domain's vocabulary.

    A domain's token is written with its domain, as in "SMILES CC", so that every id has a string of its own.
    `use_rdkit=True` lets RDKit decide what is a molecule. Otherwise fixed rules do, whatever is installed.
    """

    vocab_files_names = {
        "vocab_file": "vocab.json",
        "merges_file": "merges.txt",
        **{f"{domain.lower()}_file": f"tokenizer_{domain}.model" for domain in _DOMAIN_TAGS},
    }
    model_input_names = ["input_ids", "attention_mask"]
    # Flagged as special, but part of what users ask and the model answers.
    content_tags = tuple(f"<{slash}{name}>" for name in ("ref", "box", "quad") for slash in ("", "/"))

    def __init__(self, use_rdkit: bool = False, **kwargs: Any) -> None:
        from sentencepiece import SentencePieceProcessor

        if use_rdkit and find_spec("rdkit") is None:
            raise ImportError("`use_rdkit=True` needs RDKit. Install polyvlm with its extra `rdkit`.")
        self.use_rdkit = use_rdkit
        paths = {name: kwargs.pop(argument, None) for argument, name in self.vocab_files_names.items()}
        if missing := [name for name, path in paths.items() if path is None]:
            raise FileNotFoundError(f"The Intern-S1 tokenizer needs {', '.join(missing)}. Get a complete checkpoint.")
        self._files = {name: Path(path).read_bytes() for name, path in paths.items()}

        self._bpe = Tokenizer(models.BPE.from_file(str(paths["vocab.json"]), str(paths["merges.txt"])))
        words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        self._bpe.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        self._bpe.decoder = decoders.ByteLevel()
        self._ids: dict[str, int] = self._bpe.get_vocab()

        added = dict(kwargs.pop("added_tokens_decoder", None) or {})
        start = len(self._ids) + _QWEN_ADDED_TOKENS
        self._domains = {}
        for domain, names in _DOMAIN_TAGS.items():
            model = self._domains[domain] = SentencePieceProcessor(model_proto=self._files[f"tokenizer_{domain}.model"])
            self._ids |= {f"{domain} {model.id_to_piece(index)}": start + index for index in range(len(model))}
            start += len(model)
            for tag in (f"<{slash}{name}>" for name in names for slash in ("", "/")):
                added[start] = AddedToken(tag, normalized=False)  # Never special, so it stays a tag in any message.
                start += 1
        self._tokens = {index: token for token, index in self._ids.items()}
        super().__init__(added_tokens_decoder=added, use_rdkit=use_rdkit, **{"special_tokens_pattern": "none"} | kwargs)

    # The vocabulary.

    @property
    def vocab_size(self) -> int:
        return len(self._ids)

    @property
    def text_tokenizer(self) -> Tokenizer:
        """The part of the vocabulary that can spell any text: it has no added token and no domain's piece."""
        return self._bpe

    def get_vocab(self) -> dict[str, int]:
        return self._ids | self.added_tokens_encoder

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._tokens.get(index, "")  # The model has more rows than there are tokens.

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        start = os.path.join(save_directory, f"{filename_prefix}-" if filename_prefix else "")
        for name, content in self._files.items():
            Path(start + name).write_bytes(content)
        return tuple(start + name for name in self._files)

    # Encoding.

    def tokenize(self, text: str, split_special_tokens: bool | None = None, **kwargs: Any) -> list[str]:  # type: ignore[override]
        spell_out = self.split_special_tokens if split_special_tokens is None else split_special_tokens
        whole = {token.content for token in self.added_tokens_decoder.values() if not (spell_out and token.special)}
        text = unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text))
        scope = _Scope()
        tokens: list[str] = []
        for index, piece in enumerate(any_of(whole | _SWITCHES.keys()).split(text)):
            domain = scope.domains[-1] if scope.domains else None
            if index % 2 == 0:
                for stretch, stretch_domain in self._detect(piece, domain) if scope.depth == 0 else [(piece, domain)]:
                    tokens += self._encode_stretch(stretch, stretch_domain)
                continue
            if piece in whole:
                tokens.append(piece)
            elif _SWITCHES[piece] == _FORMULA:
                tokens += self._byte_level(piece, domain)
            if piece in _SWITCHES:
                scope.switch(piece)
        return tokens

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.tokenize(text, split_special_tokens=True)

    def open_tags(self, text: str) -> str:
        """Tags after which a text is tokenized as it would be after `text`."""
        scope = _Scope()
        for tag in _ANY_SWITCH.findall(text):
            scope.switch(tag)
        return scope.as_text()

    def _detect(self, text: str, domain: str | None) -> Iterator[tuple[str, str | None]]:
        is_valid = parses_with_rdkit if self.use_rdkit else follows_smiles_rules
        for stretch, outer in _cut(text, find_molecules(text, is_valid), "SMILES", domain):
            yield from _cut(stretch, find_proteins(stretch), "FASTA", outer)

    def _encode_stretch(self, text: str, domain: str | None) -> list[str]:
        if domain is None or not text:
            return self._byte_level(text, None)
        model = self._domains[domain]
        tokens = []
        for piece, index in zip(model.encode(text, out_type=str), model.encode(text), strict=True):
            tokens += self._byte_level(piece, domain) if index == model.unk_id() else [f"{domain} {piece}"]
        return tokens

    def _byte_level(self, text: str, domain: str | None) -> list[str]:
        """BPE tokens. Inside a domain, one that the domain's vocabulary also has takes the domain's id."""
        tokens = self._bpe.encode(text.replace(_SPACE, " ")).tokens if text else []
        return [tagged if domain and (tagged := f"{domain} {token}") in self._ids else token for token in tokens]

    # Decoding.

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        data = bytearray()
        doubtful: dict[int, str] = {}
        for token in tokens:
            domain, in_domain, piece = token.partition(" ")
            if token in self._added_tokens_encoder:
                data += token.encode()
                continue
            for character in (piece if in_domain else domain).replace(_SPACE, " "):
                if in_domain and _BYTES.get(character, 0) > 127:
                    doubtful[len(data)] = character
                data += bytes([_BYTES[character]]) if character in _BYTES else character.encode()
        return (_resolve(data, doubtful) if doubtful else data).decode(errors="replace")


def _cut(
    text: str, hits: Iterable[tuple[int, int]], inside: str, outside: str | None
) -> Iterator[tuple[str, str | None]]:
    """`text` in stretches, each with its domain."""
    done = 0
    for start, end in hits:
        yield text[done:start], outside
        yield text[start:end], inside
        done = end
    yield text[done:], outside


def _resolve(data: bytearray, doubtful: dict[int, str]) -> bytearray:
    """A domain's "é" is that letter, or the byte that BPE spells so. It is the byte only where that makes UTF-8."""
    result, position = bytearray(), 0
    for character in data.decode(errors="surrogateescape"):
        raw = character.encode(errors="surrogateescape")
        result += doubtful[position].encode() if position in doubtful and len(raw) == 1 else raw
        position += len(raw)
    return result
