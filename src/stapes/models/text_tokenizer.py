"""A language model's tokenizer, with the method names of transformers' tokenizers."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from stapes.errors import StartupError
from stapes.models.files import ModelFiles
from stapes.models.tokenizer import BYTE_OF, token_ids, tokenizer_paths

# How Qwen splits text, for its checkpoints that have no tokenizer.json to say so.
QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# How SentencePiece writes a byte of a character that it has no piece for.
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class TextTokenizer:
    """Loads tokenizer.json, or Qwen's vocab.json and merges.txt, without importing transformers."""

    def __init__(self, files: ModelFiles) -> None:
        self.config = files.read_json("tokenizer_config.json", optional=True)
        path, merges = tokenizer_paths(files)
        try:
            if merges is None:
                self._full = Tokenizer.from_file(str(path))
            else:
                self._full = _qwen_tokenizer(models.BPE.from_file(str(path), str(merges)))
            _add_listed_tokens(self._full, self.config.get("added_tokens_decoder", {}))
        except Exception as error:  # The library raises plain Exception.
            raise StartupError(f"{path.name} of {files.name} cannot be read: {error}") from None
        self._full.no_truncation()
        self._full.no_padding()
        self._added = self._full.get_added_tokens_decoder()
        self._is_byte_level = isinstance(self._full.decoder, decoders.ByteLevel)

    def __len__(self) -> int:
        return int(self._full.get_vocab_size())

    def special(self, role: str) -> str | None:
        """The text of a special token by its role, such as `eos_token`."""
        token = self.config.get(role)
        return token.get("content") if isinstance(token, dict) else token

    @property
    def eos_token(self) -> str | None:
        return self.special("eos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self.id_of(self.eos_token or "")

    def convert_tokens_to_ids(self, tokens: str | list[str]) -> int | list[int | None] | None:
        return self.id_of(tokens) if isinstance(tokens, str) else [*map(self.id_of, tokens)]

    def id_of(self, token: str) -> int | None:
        found: int | None = self._full.token_to_id(token)
        return found

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self._full.id_to_token(token) or "" for token in ids]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return token_ids(self._full, text, add_special_tokens=add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        """Encode a user's text. Special tokens that are typed into it stay text."""
        return token_ids(self._plain, text)

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the special tokens in a text."""
        texts = sorted((token.content for token in self._added.values() if token.special), key=len)
        return re.compile("|".join(map(re.escape, reversed(texts))) or "(?!)")

    @cached_property
    def _plain(self) -> Tokenizer:
        plain = Tokenizer(self._full.model)
        plain.normalizer, plain.pre_tokenizer = self._full.normalizer, self._full.pre_tokenizer
        return plain

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Turn ids into text. Ids past the tokenizer's last, which models often have, give none."""
        return str(self._full.decode([int(token) for token in ids], skip_special_tokens))

    def batch_decode(self, rows: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in rows]

    def token_bytes(self, token: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        if token in self._added:
            return str(self._added[token].content).encode()
        piece = self._full.id_to_token(token) or ""
        if self._is_byte_level:
            return bytes(BYTE_OF[character] for character in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.token_text(token).encode()

    def token_text(self, token: int, skip_special_tokens: bool = False) -> str:
        """The token as it reads in the middle of a text. SentencePiece drops the space that begins a text."""
        return self.decode([*self.anchor, token], skip_special_tokens).removeprefix(self._anchor_text)

    @cached_property
    def anchor(self) -> tuple[int, ...]:
        """Tokens to decode before others, so that those do not begin the text."""
        return () if self._is_byte_level else tuple(self.encode_plain("a"))

    @cached_property
    def _anchor_text(self) -> str:
        return self.decode(self.anchor)

    def is_added(self, token: int) -> bool:
        return token in self._added


def _qwen_tokenizer(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(QWEN_PIECES), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_listed_tokens(tokenizer: Tokenizer, listed: dict[str, Any]) -> None:
    """Add the tokens that some checkpoints list in their config but lack in tokenizer.json."""
    known = tokenizer.get_added_tokens_decoder()
    missing = sorted((int(number), entry) for number, entry in listed.items() if int(number) not in known)
    tokens = [
        AddedToken(entry["content"], special=entry.get("special", False), normalized=False)
        for _, entry in missing
    ]
    tokenizer.add_tokens(tokens)
    for number, entry in missing:
        if tokenizer.token_to_id(entry["content"]) != number:
            raise ValueError(f"the ids of its added tokens leave a gap before {number}")
