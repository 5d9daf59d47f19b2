"""Tokens' bytes into text, a piece at a time."""

import codecs

_WRITTEN_WITHOUT_SPACES = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})


class TextJoiner:
    """Gives whole characters only, with no white space at either end of a window."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._pieces: list[str] = []
        self._held = ""  # white space that counts only if more text follows
        self._window_begins = True

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, data: bytes) -> str:
        decoded = self._decoder.decode(data)
        if self._window_begins:
            decoded = decoded.lstrip()
        visible = decoded.rstrip()
        if not visible:
            self._held += decoded
            return ""
        piece, self._held, self._window_begins = self._held + visible, decoded[len(visible) :], False
        self._pieces.append(piece)
        return piece

    def end_window(self, language: str) -> None:
        self._decoder.reset()
        self._held = " " if self._pieces and language not in _WRITTEN_WITHOUT_SPACES else ""
        self._window_begins = True
