"""Byte-level BPE, as Whisper uses it."""

import zlib
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

from stapes.errors import StartupError
from stapes.models.files import ModelFiles

# A longer text is encoded by the batch call, the only one that releases the interpreter lock. That call also
# starts threads, which a short text is not worth.
_SHORT_TEXT_CHARACTERS = 8192

# The vocabulary writes bytes as printable characters: these as themselves, the rest as 256, 257, ...
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def token_ids(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = True) -> list[int]:
    """Encode text. For a long one, other threads can run meanwhile."""
    if len(text) > _SHORT_TEXT_CHARACTERS:
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def tokenizer_paths(files: ModelFiles) -> tuple[Path, Path | None]:
    """tokenizer.json alone, or vocab.json and merges.txt."""
    path = files.require("tokenizer.json", "vocab.json")
    return path, None if path.name == "tokenizer.json" else files.require("merges.txt")


def tokenizer_checksums(files: ModelFiles) -> list[int]:
    """Checksums that identify a tokenizer without loading it, which would take 0.15 s or more."""
    return [zlib.crc32(path.read_bytes()) for path in tokenizer_paths(files) if path]


class ByteTokenizer:
    """Converts between text and ids without ever reading a special token from the text."""

    def __init__(self, files: ModelFiles) -> None:
        path, merges = tokenizer_paths(files)
        try:
            if merges is None:
                full = Tokenizer.from_file(str(path))
                model = full.model
                self.added = {t.content: i for i, t in full.get_added_tokens_decoder().items()}
            else:
                model = models.BPE.from_file(str(path), str(merges))
        except Exception as error:  # The library raises plain Exception.
            raise StartupError(f"{path.name} of {files.name} cannot be read: {error}") from None
        if merges is not None:
            self.added = files.read_json("added_tokens.json", optional=True)
        self._added_ids = frozenset(self.added.values())
        # Without the added tokens, so that nothing a user types can become one.
        self._plain = Tokenizer(model)
        self._plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)

    def id_of(self, token: str) -> int | None:
        return self.added.get(token, self._plain.token_to_id(token))

    def encode(self, text: str) -> list[int]:
        return token_ids(self._plain, text)

    def token_bytes(self, token: int) -> bytes:
        """The token's text, which may be part of a character. An added token has none."""
        piece = None if token in self._added_ids else self._plain.id_to_token(token)
        return bytes(BYTE_OF[character] for character in piece or "")
