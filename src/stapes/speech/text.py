"""Tokens' bytes into text, a piece at a time."""

import codecs

from stapes.speech.transcript import TokenLogprob
from stapes.speech.words import takes_space


class TextJoiner:
    """Gives whole characters only, with no white space at either end of a passage."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self._pieces: list[str] = []
        self._held = ""  # white space that counts only if more text follows
        self._passage_begins = True
        self._unshown: list[TokenLogprob] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, token: TokenLogprob) -> tuple[str, list[TokenLogprob]]:
        """The text that can now be shown, if any, and the tokens that it came from."""
        if token.bytes:
            self._unshown.append(token)
        decoded = self._decoder.decode(token.bytes)
        if self._passage_begins:
            decoded = decoded.lstrip()
        visible = decoded.rstrip()
        if not visible:
            self._held += decoded
            return "", []
        piece, self._held, self._passage_begins = self._held + visible, decoded[len(visible) :], False
        self._pieces.append(piece)
        shown, self._unshown = self._unshown, []
        return piece, shown

    def forget(self) -> None:
        """Keep only as much of `text` as spacing needs."""
        del self._pieces[:-1]

    def end_passage(self, language: str | None) -> None:
        self._decoder.reset()
        self._unshown = []
        self._held = " " if self._pieces and takes_space(self._pieces[-1], language) else ""
        self._passage_begins = True
