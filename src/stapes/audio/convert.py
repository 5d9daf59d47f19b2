"""Samples of any type, channel count and rate, written out as 16 kHz float32."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple, cast

import av
import numpy as np
from numpy.typing import NDArray

from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Omission, Samples
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, no_room
from stapes.utils.resources import check_disk

MIN_RATE, MAX_RATE = 1000, 768_000
MAX_CHANNELS = 64
# Some programs write floats at the scale of their integers.
MAX_AMPLITUDE = 2.0**32

# Codec frames last some 20 ms. Gathering them spreads the cost of each call, and gives the test for opposed
# channels enough to go on.
BLOCK_SAMPLES = 32768
_OPPOSED_CORRELATION = -0.5


class Chunk(NamedTuple):
    samples: NDArray[Any]  # (channels, time), float or integer PCM
    rate: int


class Gap(NamedTuple):
    """Time without audio, which is not stored. It has silent chunks on both sides."""

    frames: int  # of the speech detector

    @property
    def seconds(self) -> float:
        return self.frames * FRAME_SAMPLES / SAMPLE_RATE


def silence(samples: int, like: Chunk) -> Iterator[Chunk]:
    """Silent chunks in the format of `like`, so that resampling runs on through them."""
    dtype = like.samples.dtype
    zero = np.array(128 if dtype == np.uint8 else 0, dtype)
    for start in range(0, samples, BLOCK_SAMPLES):
        yield Chunk(
            np.broadcast_to(zero, (len(like.samples), min(samples - start, BLOCK_SAMPLES))), like.rate
        )


def write_samples(
    pieces: Iterable[Chunk | Gap], output: IO[bytes], limits: RequestLimits | None, *, separate: bool = False
) -> tuple[int, list[Omission]]:
    """Convert audio whose format may change from one chunk to the next, holding only a block at a time.

    Returns the number of channels written, and the gaps that were left out. There is one channel, or with
    `separate` those of the first chunk, interleaved.
    """
    written = omitted = kept = 0
    omissions: list[Omission] = []
    for form, run in groupby(pieces, _form_of):
        if isinstance(form, Gap):
            omissions.append(Omission(written // FRAME_SAMPLES, form.frames))
            omitted += form.frames * FRAME_SAMPLES
            continue
        rate, channels, _ = form
        check_format(rate, channels)
        kept = kept or (channels if separate else 1)
        if separate and channels > kept:
            message = f"the audio goes from {kept} to {channels} channels, so they cannot be kept separate"
            raise InvalidRequestError(message, param="channels")
        blocks = map(to_float, _gather(cast(Iterable[Chunk], run)))
        for block in _resample(blocks if separate else _mix(blocks, channels), rate):
            written += block.shape[1]
            if limits is not None and (written + omitted) * kept / SAMPLE_RATE > limits.max_audio_seconds:
                raise too_long(limits, kept)
            _write(np.pad(block, ((0, kept - len(block)), (0, 0))).T.ravel(), output)
    if not written:
        raise InvalidRequestError("the audio is empty: it has no samples", param="file")
    return kept, omissions


def _form_of(piece: Chunk | Gap) -> Gap | tuple[int, int, np.dtype[Any]]:
    return piece if isinstance(piece, Gap) else (piece.rate, len(piece.samples), piece.samples.dtype)


def too_long(limits: RequestLimits, channels: int) -> InvalidRequestError:
    what = "the audio is longer than the limit of {} seconds"
    if channels > 1:
        what += " over its channels"
    return limits.refusal("max_audio_seconds", what, "file")


def mono_blocks(chunks: Iterable[Chunk]) -> Iterator[Samples]:
    """The same conversion for a live stream, in which no chunk may wait for the next."""
    for (rate, channels), run in groupby(chunks, lambda chunk: (chunk.rate, len(chunk.samples))):
        check_format(rate, channels)
        blocks = (to_float(chunk.samples) for chunk in run if chunk.samples.size)
        yield from (block[0] for block in _resample(_mix(blocks, channels), rate))


def check_format(rate: int, channels: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        message = f"the sample rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {rate}"
        raise InvalidRequestError(message, param="file")
    if channels > MAX_CHANNELS:
        message = f"the audio has {channels} channels, and the limit is {MAX_CHANNELS}"
        raise InvalidRequestError(message, param="file")


def _gather(chunks: Iterable[Chunk]) -> Iterator[NDArray[Any]]:
    pending, length = [], 0
    for samples, _ in chunks:
        pending.append(samples)
        length += samples.shape[1]
        if length >= BLOCK_SAMPLES:
            yield np.concatenate(pending, axis=1)
            pending, length = [], 0
    if length:
        yield np.concatenate(pending, axis=1)


def to_float(block: NDArray[Any]) -> Samples:
    if block.dtype.kind != "f":
        scaled = block.astype(np.float32, order="C") / np.float32(2.0 ** (8 * block.itemsize - 1))
        return scaled - np.float32(1) if block.dtype.kind == "u" else scaled
    peak = float(np.abs(block).max())
    if not np.isfinite(peak):
        raise InvalidRequestError("the audio has samples that are not finite (NaN or infinity)", param="file")
    if peak > MAX_AMPLITUDE:
        message = f"the audio has samples as large as {peak:g}; scale float samples to between -1 and 1"
        raise InvalidRequestError(message, param="file")
    return np.ascontiguousarray(block, np.float32)


def _mix(blocks: Iterable[Samples], channels: int) -> Iterator[Samples]:
    """Average the channels, inverting any that would cancel those before it."""
    # A sign holds until the signal speaks against it, since every change of sign is a click.
    signs = [1] * channels
    for block in blocks:
        total = block[0]
        for channel in range(1, channels):
            if signs[channel] * _correlation(total, block[channel]) < _OPPOSED_CORRELATION:
                signs[channel] *= -1
            total = total + block[channel] if signs[channel] > 0 else total - block[channel]
        yield total[None] / np.float32(channels)


def _correlation(first: Samples, second: Samples) -> float:
    first, second = first - first.mean(), second - second.mean()
    # Not `@`, which would wake a pool of BLAS threads.
    scale = (float((first * first).sum()) * float((second * second).sum())) ** 0.5
    return float((first * second).sum()) / scale if scale else 0.0


def _resample(blocks: Iterable[Samples], rate: int) -> Iterator[NDArray[Any]]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    # One for each channel, so that any layout will do.
    resamplers: list[av.AudioResampler] = []
    for block in blocks:
        resamplers = resamplers or [av.AudioResampler(rate=SAMPLE_RATE, threads=1) for _ in block]
        frames = [av.AudioFrame.from_ndarray(row[None], format="flt", layout="mono") for row in block]
        for frame in frames:
            frame.sample_rate = rate
        yield from _side_by_side([r.resample(frame) for r, frame in zip(resamplers, frames, strict=True)])
    yield from _side_by_side([resampler.resample(None) for resampler in resamplers])


def _side_by_side(channels: list[list[av.AudioFrame]]) -> Iterator[NDArray[Any]]:
    for frames in zip(*channels, strict=True):
        yield np.concatenate([frame.to_ndarray() for frame in frames])


def _write(block: Samples, output: IO[bytes]) -> None:
    try:
        output.write(block.data)
        output.flush()
        check_disk(output, output.tell())
    except OSError as error:
        raise no_room("the decoded audio", error) from error
