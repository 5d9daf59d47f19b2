"""Joining the windows' text, in order, into deltas and a transcript."""

import codecs
import itertools
from collections.abc import Iterable, Sequence

from stapes.audio.chunking import AudioChunk, Span
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import Language
from stapes.speech.segments import TextPiece, make_segments
from stapes.speech.transcript import (
    Delta,
    Segment,
    Skipped,
    TokenLogprob,
    Transcript,
    languages_of,
    written_language,
)
from stapes.speech.window import WindowResult
from stapes.speech.words import takes_space

# A detected language gets a warning if the model thought it less likely than all the others together.
_MIN_LANGUAGE_PROBABILITY = 0.5


class TextJoiner:
    """Decodes tokens into text of whole characters, with one space or none between two pieces."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        self.last_text = ""  # the latest that `add` gave
        self._held_space = ""  # it counts only if more text follows
        self._at_piece_start = True
        self._held_tokens: list[TokenLogprob] = []

    def add(self, data: bytes, logprob: float) -> tuple[str, tuple[TokenLogprob, ...]]:
        """Take a token. Return the text that can now be shown, if any, and the tokens that it came from."""
        if data:
            self._held_tokens.append(TokenLogprob(data, logprob))
        decoded = self._decoder.decode(data)
        if self._at_piece_start:
            decoded = decoded.lstrip()
        visible = decoded.rstrip()
        if not visible:
            self._held_space += decoded
            return "", ()
        self.last_text = self._held_space + visible
        self._held_space, self._at_piece_start = decoded[len(visible) :], False
        shown, self._held_tokens = tuple(self._held_tokens), []
        return self.last_text, shown

    def end_piece(self, language: str | None) -> None:
        """Drop an unfinished character, and put a space before the next text if the language has them."""
        self._decoder.reset()
        self._held_tokens = []
        self._held_space = " " if self.last_text and takes_space(self.last_text, language) else ""
        self._at_piece_start = True


class TranscriptBuilder:
    """Builds one channel's transcript from its windows, which must be added in order.

    `speech` is the audio that the windows cover, and `language` what is known before the first of them.
    """

    def __init__(self, options: TranscriptionOptions, speech: AudioChunk, language: Language) -> None:
        self._options = options
        self._channel = speech.channel if options.channels == "separate" else None
        self._duration = speech.recording.duration
        self._skipped = _outside(speech.spans, speech.recording.num_samples)
        self.language = language
        self._joiner = TextJoiner()
        self._texts: list[str] = []
        self._segments: list[Segment] = []
        self._token_ids: list[int] = []
        self._warnings: list[str] = []
        self._prompt_tokens = 0
        self._timed = True
        self._cut_off = False
        # How much of the current window has been added: whole pieces, and tokens of the next.
        self._pieces_added = self._tokens_added = 0

    def add_piece(self, piece: TextPiece) -> list[Delta]:
        """Take a piece that the current window has emitted. Return a delta for each token that adds text."""
        deltas = []
        for token in piece.tokens[self._tokens_added :]:
            self._token_ids.append(token.id)
            text, logprobs = self._joiner.add(token.bytes, token.logprob)
            if text:
                self._texts.append(text)
                prompt_tokens = self._prompt_tokens + piece.prompt_tokens
                deltas.append(Delta(text, logprobs, prompt_tokens, len(self._token_ids)))
        self._tokens_added = len(piece.tokens)
        if piece.finished:
            self._joiner.end_piece(written_language(self._options.task, piece.language))
            self._segments += make_segments(piece, self._channel)
            self._prompt_tokens += piece.prompt_tokens
            self._timed = self._timed and piece.timed
            self._pieces_added, self._tokens_added = self._pieces_added + 1, 0
        return deltas

    def add_window(self, result: WindowResult) -> list[Segment]:
        """End the current window, adding whatever of its text was not emitted. Return the new segments."""
        first = len(self._segments)
        for piece in result.pieces[self._pieces_added :]:
            self.add_piece(piece)
        self._pieces_added = 0
        self._skipped += result.skipped
        self._warnings += result.warnings
        self._cut_off = self._cut_off or result.cut_off
        if self.language.code is None:
            self.language = result.language
        return self._segments[first:]

    def build(self, given_language: str | None) -> Transcript:
        """Return the transcript. Without any text, a detected language means nothing and is not reported."""
        skipped = [Skipped.of_samples(*span, self._channel) for span in _merged(self._skipped)]
        warnings = []
        code, probability = self.language
        main = next(iter(languages_of(self._segments)), None)
        if code and code == main and probability < _MIN_LANGUAGE_PROBABILITY:
            warnings.append(
                f"the language was detected as {code} with a probability of only {probability:.2f}; "
                "name it if you know it"
            )
        return Transcript(
            text="".join(self._texts),
            language=main if self._segments else given_language,
            duration=self._duration,
            task=self._options.task,
            segments=self._segments,
            timed=self._timed,
            skipped=skipped,
            tokens=self._token_ids,
            prompt_tokens=self._prompt_tokens,
            warnings=warnings + self._warnings,
            finish_reason="length" if self._cut_off else "stop",
        )


def merge_channels(
    channels: Sequence[Transcript], options: TranscriptionOptions
) -> tuple[list[Delta], Transcript]:
    """Interleave the channels' segments by their starts. Return a delta for each, and the whole."""
    segments = sorted((segment for each in channels for segment in each.segments), key=lambda s: s.start)
    prompt_tokens = sum(each.prompt_tokens for each in channels)
    joiner = TextJoiner()
    deltas: list[Delta] = []
    output_tokens = 0
    for segment in segments:
        output_tokens += len(segment.tokens)
        text = "".join(joiner.add(*token)[0] for token in segment.logprobs)
        joiner.end_piece(written_language(options.task, segment.language))
        deltas.append(Delta(text, tuple(segment.logprobs), prompt_tokens, output_tokens))
    return deltas, Transcript(
        text="".join(delta.text for delta in deltas),
        language=next(iter(languages_of(segments)), channels[0].language),
        duration=channels[0].duration,
        task=options.task,
        segments=segments,
        timed=all(each.timed for each in channels),
        skipped=sorted((gap for each in channels for gap in each.skipped), key=lambda gap: gap.start),
        tokens=[token for each in channels for token in each.tokens],
        prompt_tokens=prompt_tokens,
        warnings=[f"channel {i}: {warning}" for i, each in enumerate(channels) for warning in each.warnings],
        finish_reason="length" if any(each.finish_reason == "length" for each in channels) else "stop",
    )


def _outside(spans: Iterable[Span], end: int) -> list[Span]:
    """Return the stretches before, between and after `spans`. Some may be empty."""
    bounds = [0, *itertools.chain.from_iterable(spans), end]
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, drop the empty ones, and join those that touch."""
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if start >= stop:
            continue
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged
