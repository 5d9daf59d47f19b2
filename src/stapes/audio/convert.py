"""Samples of any type, channel count and rate, written out as 16 kHz float32."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Omission, Samples
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError, no_room
from stapes.utils.resources import check_disk

if TYPE_CHECKING:
    import av

# Limits on the source's format, in Hz and channels. They bound the work that a small file can cause.
MIN_RATE, MAX_RATE = 1000, 768_000
MAX_CHANNELS = 64
# The largest float sample that is accepted. Some programs write floats at the scale of their integers.
MAX_AMPLITUDE = 2.0**32

# Codec frames last some 20 ms. Joining them into blocks of this length spreads the cost of each call, and
# gives the test for inverted channels enough samples.
BLOCK_SAMPLES = 32768
# A channel that correlates with the mix so far below this is taken to have inverted polarity.
_OPPOSED_CORRELATION = -0.5


class PcmBlock(NamedTuple):
    """Decoded samples in the source's own type, channel count and rate."""

    samples: NDArray[Any]  # (channels, time), float or integer PCM
    rate: int


class Gap(NamedTuple):
    """Time without audio, which is not stored. Silent blocks come before and after it."""

    frames: int  # of the speech detector

    @property
    def seconds(self) -> float:
        return self.frames * FRAME_SAMPLES / SAMPLE_RATE


def silence(samples: int, template: PcmBlock) -> Iterator[PcmBlock]:
    """Yield silent blocks in the format of `template`, so that resampling runs on through them."""
    dtype = template.samples.dtype
    zero = np.array(128 if dtype == np.uint8 else 0, dtype)
    for start in range(0, samples, BLOCK_SAMPLES):
        yield PcmBlock(
            np.broadcast_to(zero, (len(template.samples), min(samples - start, BLOCK_SAMPLES))), template.rate
        )


def write_samples(
    pieces: Iterable[PcmBlock | Gap],
    output: IO[bytes],
    limits: RequestLimits | None,
    *,
    separate: bool = False,
) -> tuple[int, list[Omission]]:
    """Convert audio whose format may change from one block to the next, holding only one at a time.

    Returns the number of channels written, and the gaps that were left out. There is one channel, or with
    `separate` those of the first block, interleaved.
    """
    written = omitted = out_channels = 0
    omissions: list[Omission] = []
    for pcm_format, run in groupby(pieces, _format_of):
        if isinstance(pcm_format, Gap):
            omissions.append(Omission(written // FRAME_SAMPLES, pcm_format.frames))
            omitted += pcm_format.frames * FRAME_SAMPLES
            continue
        rate, channels, _ = pcm_format
        check_format(rate, channels)
        if not out_channels:
            out_channels = channels if separate else 1
        if separate and channels > out_channels:
            change = f"from {out_channels} to {channels} channels"
            message = f"the audio goes {change}, so they cannot be kept separate"
            raise InvalidRequestError(message, param="channels")
        blocks = map(to_float, _rebatch(cast(Iterable[PcmBlock], run)))
        for block in _resample(blocks if separate else _mix(blocks, channels), rate):
            written += block.shape[1]
            seconds = (written + omitted) * out_channels / SAMPLE_RATE
            if limits is not None and seconds > limits.max_audio_seconds:
                raise too_long_error(limits, out_channels)
            _write(np.pad(block, ((0, out_channels - len(block)), (0, 0))).T.ravel(), output)
    if not written:
        raise InvalidRequestError("the audio is empty: it has no samples", param="file")
    return out_channels, omissions


def _format_of(piece: PcmBlock | Gap) -> Gap | tuple[int, int, np.dtype[Any]]:
    return piece if isinstance(piece, Gap) else (piece.rate, len(piece.samples), piece.samples.dtype)


def too_long_error(limits: RequestLimits, channels: int) -> InvalidRequestError:
    """The refusal of audio that passes `max_audio_seconds`."""
    what = "the audio is longer than the limit of {} seconds"
    if channels > 1:
        what += " over its channels"
    return limits.refusal("max_audio_seconds", what, "file")


def mono_blocks(pcm_blocks: Iterable[PcmBlock]) -> Iterator[Samples]:
    """Convert a live stream to 16 kHz mono. Unlike `write_samples`, it holds no block back for the next."""
    for (rate, channels), run in groupby(pcm_blocks, lambda pcm: (pcm.rate, len(pcm.samples))):
        check_format(rate, channels)
        blocks = (to_float(pcm.samples) for pcm in run if pcm.samples.size)
        yield from (block[0] for block in _resample(_mix(blocks, channels), rate))


def check_format(rate: int, channels: int) -> None:
    """Raise InvalidRequestError for a sample rate or a channel count outside the limits."""
    if not MIN_RATE <= rate <= MAX_RATE:
        message = f"the sample rate must be from {MIN_RATE} to {MAX_RATE} Hz, not {rate}"
        raise InvalidRequestError(message, param="file")
    if channels > MAX_CHANNELS:
        message = f"the audio has {channels} channels, and the limit is {MAX_CHANNELS}"
        raise InvalidRequestError(message, param="file")


def _rebatch(pcm_blocks: Iterable[PcmBlock]) -> Iterator[NDArray[Any]]:
    """Join short blocks until they have at least BLOCK_SAMPLES."""
    pending, length = [], 0
    for samples, _ in pcm_blocks:
        pending.append(samples)
        length += samples.shape[1]
        if length >= BLOCK_SAMPLES:
            yield np.concatenate(pending, axis=1)
            pending, length = [], 0
    if length:
        yield np.concatenate(pending, axis=1)


def to_float(block: NDArray[Any]) -> Samples:
    """Scale integer PCM to float32 between -1 and 1. Float samples are checked and left at their scale."""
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
    # A channel keeps its sign until a block correlates against it, since every change of sign is a click.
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
    import av  # The web process uses this module too, and need not load PyAV for that.

    # One for each channel, so that any layout will do.
    resamplers: list[av.AudioResampler] = []
    for block in blocks:
        resamplers = resamplers or [av.AudioResampler(rate=SAMPLE_RATE, threads=1) for _ in block]
        frames = [av.AudioFrame.from_ndarray(row[None], format="flt", layout="mono") for row in block]
        for frame in frames:
            frame.sample_rate = rate
        yield from _stack_channels([r.resample(frame) for r, frame in zip(resamplers, frames, strict=True)])
    yield from _stack_channels([resampler.resample(None) for resampler in resamplers])


def _stack_channels(channels: list[list["av.AudioFrame"]]) -> Iterator[NDArray[Any]]:
    for frames in zip(*channels, strict=True):
        yield np.concatenate([frame.to_ndarray() for frame in frames])


def _write(block: Samples, output: IO[bytes]) -> None:
    try:
        output.write(block.data)
        output.flush()
        check_disk(output, output.tell())
    except OSError as error:
        raise no_room("the decoded audio", error) from error
