"""The self-check: how far int8 and folding move a checkpoint's output from that of the exact model.

Its result is a verdict. Those of the published Whisper checkpoints ship in verdicts.json, and others are
cached on the machine that measured them.
"""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor

from stapes.engine.decoder.model_runner import ModelRunner
from stapes.engine.decoder.scheduler import ScheduledSequence
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.messages import GenerateRequest
from stapes.engine.probe import ProbeClip, probe_clips
from stapes.errors import StapesError
from stapes.models.checkpoint import Checkpoint
from stapes.models.interfaces import CheckedFamily, DecoderFamily, PromptContext, is_decoder
from stapes.models.model import Model
from stapes.models.prompt import Audio, Tokens
from stapes.ops.backend import Precision
from stapes.ops.cache import PagedCache
from stapes.ops.devices import CPU
from stapes.ops.group import SINGLE_RANK, Group
from stapes.ops.pages import pages_for
from stapes.ops.quantize import NUMERICS_VERSION
from stapes.ops.reference import TransientBackend
from stapes.utils.files import cache_folder, replacing

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

log = logging.getLogger(__name__)

# The largest mean KL divergence, in nats per token, that counts as the same model. docs/accuracy.md has
# the measurements behind it.
TOLERANCE = 0.02
# The divergence of a variant that gave NaN or could not be measured. It is finite, so that JSON can hold it.
FAILED = 1e9
SHIPPED = Path(__file__).with_name("verdicts.json")

Verdict = TypeVar("Verdict", bound="DataclassInstance")


class TeacherForcer:
    """Runs a model over a probe clip's known text, in one pass and without a scheduler."""

    def __init__(self, family: DecoderFamily, device: torch.device = CPU) -> None:
        self._device = device
        self._family = family
        self._speech = family.prompts()

    @torch.inference_mode()
    def logits(self, model: Model, clip: ProbeClip, *, fold: bool, dtype: torch.dtype) -> Tensor:
        """The logits before each token of the clip's text, and after the last. `dtype` is the cache's."""
        request = self._request(clip, fold)
        sequence = Sequence(request, self._family.spec)
        length = len(sequence.tokens)
        cross_pages, self_pages = pages_for(sequence.cross_rows), pages_for(length)
        sequence.cross_pages = list(range(cross_pages))
        sequence.pages = list(range(cross_pages, cross_pages + self_pages))
        cache = PagedCache(model.cache_shape, cross_pages + self_pages, dtype, self._device)
        scored = range(length - len(request.forced) - 1, length)
        return ModelRunner(model, cache).logits([ScheduledSequence(sequence, 0, length)], [scored])

    def _request(self, clip: ProbeClip, fold: bool) -> GenerateRequest:
        """A request that forces the clip's text. A text model gets its first token in place of the audio."""
        spec = self._family.spec
        if self._speech:
            audio = Audio(clip.pcm(spec.window_samples), fold, clip.pauses)
            prompt = self._speech.build(audio, "transcribe", ["en"], PromptContext())
            answer = self._speech.encode_answer(clip.text)
        else:
            first, *answer = self._family.text_prompts().tokenizer.encode(clip.text)
            prompt = [Tokens((first,))]
        return GenerateRequest(prompt, max_tokens=1, forced=tuple(answer[: spec.max_positions // 2]))


@dataclass(frozen=True)
class Divergences:
    """Mean KL divergence from the exact model's next-token distribution."""

    int8_folded: float
    int8: float
    folded: float

    def of(self, *, int8: bool, fold: bool) -> float:
        if int8:
            return self.int8_folded if fold else self.int8
        return self.folded if fold else 0.0


@torch.inference_mode()
def measure(
    family: DecoderFamily,
    checkpoint: Checkpoint,
    quantised: Model | None,
    device: torch.device = CPU,
    group: Group = SINGLE_RANK,
) -> Divergences:
    """Compare the `quantised` model, and folding, with the exact model on the probe clips.

    The exact model is read one layer at a time, so the check needs little more memory than serving. Every
    clip is used, however long that takes, so that a busy machine finds what an idle one does.
    """
    forcer = TeacherForcer(family, device)
    exact = family.build(checkpoint, TransientBackend(Precision(), device, group))
    variants: list[tuple[Model, bool]] = []  # in the order of the fields of `Divergences`
    if quantised is not None:
        if family.folds:
            variants.append((quantised, True))
        variants.append((quantised, False))
    if family.folds:
        variants.append((exact, True))
    pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in variants]
    for clip in probe_clips():
        reference = forcer.logits(exact, clip, fold=False, dtype=torch.float32)
        for (model, fold), results in zip(variants, pairs, strict=True):
            dtype = torch.float32 if model is exact else int8_cache_dtype(family)
            results.append((reference, forcer.logits(model, clip, fold=fold, dtype=dtype)))
    means = [*map(mean_divergence, pairs)]
    if quantised is None:
        return Divergences(FAILED, FAILED, *means)
    return Divergences(*means) if family.folds else Divergences(means[0], means[0], 0.0)


def int8_cache_dtype(family: CheckedFamily) -> torch.dtype:
    """The type of the KV cache beside int8 products.

    Whisper reads all of its audio's keys and values for each token, so their size sets its speed. A language
    model's keys have outliers that int8 cannot hold.
    """
    return torch.int8 if is_decoder(family) and family.spec.cross_attention else torch.float16


def mean_divergence(clips: list[tuple[Tensor, Tensor]]) -> float:
    """The mean KL divergence, from the exact model's and another's logits for each clip.

    Each clip counts alike, not each token: the shorter a clip, the more bad folding shows.
    """
    means = []
    for logits in clips:
        exact, other = (each.log_softmax(1) for each in logits)
        means.append((exact.exp() * (exact - other)).sum(1).mean())
    return float(torch.stack(means).mean().nan_to_num(nan=FAILED))


def verdict_key(fingerprint: str) -> str:
    """The name under which a verdict is stored. It changes with the weights, and with our own arithmetic."""
    return f"v{NUMERICS_VERSION}-{fingerprint}"


def config_digest(family: CheckedFamily) -> str:
    """It covers the names of the configs' fields too, so renaming one would orphan every stored verdict."""
    return _digest([asdict(config) for config in family.configs])


def shipped(key: str, family: CheckedFamily, kind: type[Verdict]) -> Verdict | None:
    """The verdict that ships for these weights, if the config is the one that it was measured with.

    It holds on every machine, as all kernels share one int8 scheme.
    """
    entry = json.loads(SHIPPED.read_bytes()).get(key)
    return _parse(entry, kind) if entry and entry["config"] == config_digest(family) else None


class VerdictCache(Generic[Verdict]):
    """One checkpoint's verdicts on this machine, each for a `setup`: the kernels or device, and the ranks."""

    def __init__(self, key: str, family: CheckedFamily, kind: type[Verdict]) -> None:
        self._key = key
        self._kind = kind
        self._folder = cache_folder() / "verdicts"
        self._inputs = [config_digest(family), family.prompt_key(), [clip.text for clip in probe_clips()]]

    def load(self, setup: str) -> Verdict | None:
        return _read(self._path(setup), self._kind)

    def save(self, setup: str, verdict: Verdict) -> None:
        try:
            with replacing(self._path(setup)) as file:
                file.write(json.dumps(asdict(verdict)).encode())
        except StapesError as error:
            log.info("The self-check's result cannot be cached (%s); set STAPES_CACHE to keep it", error)

    def migrate(self, suffix: str, setup: str) -> Verdict | None:
        """Adopt a file of format 2, named for the weights alone, for the first setup that opens it."""
        verdict = _read(self._folder / f"{self._key}{suffix}.json", self._kind)
        # Another rank or replica may just have done the same for this setup.
        if verdict is None or set(self._folder.glob(f"{self._key}.*.json")) - {self._path(setup)}:
            return None
        self.save(setup, verdict)
        return verdict

    def _path(self, setup: str) -> Path:
        return self._folder / f"{self._key}.{_digest([*self._inputs, setup])}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read(path: Path, kind: type[Verdict]) -> Verdict | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return _parse(json.loads(path.read_bytes()), kind)
    return None


def _parse(entry: dict[str, Any], kind: type[Verdict]) -> Verdict:
    return kind(**{name: convert(entry[name]) for name, convert in get_type_hints(kind).items()})
