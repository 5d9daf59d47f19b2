"""The start-up of a transducer: its precision, its self-check and its limits."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from stapes.engine.messages import AudioRequest, EngineInfo
from stapes.engine.probe import probe_clips
from stapes.engine.startup.kinds import LoadedModel, StartupContext
from stapes.engine.startup.precision import choose_model, resolve_precision
from stapes.engine.startup.self_check import FAILED, Divergences, mean_divergence
from stapes.engine.transducer.search import TdtSearch, Transcription
from stapes.engine.transducer.stepper import Limits, TransducerStepper
from stapes.errors import StartupError
from stapes.models.checkpoint import Checkpoint
from stapes.models.interfaces import TransducerFamily
from stapes.models.prompt import Audio
from stapes.models.transducer import CtcModel, TdtModel
from stapes.ops.backend import Precision
from stapes.ops.devices import CPU, indices
from stapes.ops.group import SINGLE_RANK, Group
from stapes.ops.reference import TransientBackend
from stapes.ops.select import make_backend
from stapes.utils.heap import keep_freed_memory, return_freed_memory

log = logging.getLogger(__name__)

_CPU_SEQUENCES, _GPU_SEQUENCES = 32, 256
# On two threads that is 30 s of audio, beyond which the products get no faster.
_CPU_ROWS_PER_THREAD = 192
_GPU_ROWS_PER_STEP = 16384
_KEPT_ACTIVATION_BYTES = 64 << 20  # More saves page faults and holds memory.


def load_transducer(family: TransducerFamily, context: StartupContext) -> LoadedModel:
    """The `KindLoader` of transducers."""
    placement, device = context.placement, context.placement.device
    settings = resolve_precision(family, device, context.settings)
    if settings.tensor_parallel_size > 1:
        raise StartupError(f"{settings.model} cannot be split over ranks; use --data-parallel-size")
    for name in ("max_model_len", "kv_cache_memory_bytes"):
        if getattr(settings, name) is not None:
            log.info("%s has no effect: this model has neither a prompt nor a KV cache", name)
    backend = partial(make_backend, device=device, traced=settings.profiler_config is not None)
    chosen = choose_model(settings, family, placement, backend, family.build, partial(measure, family))
    model, ops = chosen.model, chosen.ops

    if device == CPU:
        sequences, rows = _CPU_SEQUENCES, _CPU_ROWS_PER_THREAD * placement.threads
    else:
        sequences, rows = _GPU_SEQUENCES, _GPU_ROWS_PER_STEP
    limits = Limits(settings.max_num_seqs or sequences, settings.max_num_batched_tokens or rows)
    stepper = TransducerStepper(family, model, limits, device, context.shared_state, context.on_error)
    return_freed_memory()
    keep_freed_memory(_KEPT_ACTIVATION_BYTES)
    info = EngineInfo(
        backend=ops.name,
        isa=ops.isa,
        dtype=str(ops.precision.dtype).removeprefix("torch."),
        quantization="int8" if ops.precision.int8 else "none",
        fold=False,
        threads=placement.threads,
        max_model_len=family.encoder_rows(family.window_samples),
        max_num_seqs=limits.max_sequences,
        device=device.type,
        data_parallel_size=settings.data_parallel_size,
    )
    shortest = min(probe_clips(), key=lambda clip: len(clip.text))
    return LoadedModel(stepper, info, (AudioRequest(Audio(shortest.pcm(family.window_samples))),))


@torch.inference_mode()
def measure(
    family: TransducerFamily,
    checkpoint: Checkpoint,
    quantised: TdtModel | CtcModel | None,
    device: torch.device = CPU,
    group: Group = SINGLE_RANK,
) -> Divergences:
    """Compare the `quantised` model with the exact one on the probe clips, along the exact one's choices."""
    if quantised is None:
        return Divergences(FAILED, FAILED, 0.0)
    clips = [Audio(clip.pcm(family.window_samples)) for clip in probe_clips()]
    sizes = [family.encoder_rows(len(clip.samples)) for clip in clips]
    exact = family.build(checkpoint, TransientBackend(Precision(), device, group))
    rows = [model.encode(clips).rows for model in (exact, quantised)]
    if isinstance(exact, TdtModel):
        assert isinstance(quantised, TdtModel)
        paths = _greedy_paths(exact, rows[0], sizes)
        rows = [_logits_along(model, own, paths) for model, own in zip((exact, quantised), rows, strict=True)]
    divergence = mean_divergence([(rows[0], rows[1])])
    return Divergences(divergence, divergence, 0.0)


def _greedy_paths(model: TdtModel, rows: Tensor, sizes: Sequence[int]) -> list[Transcription]:
    paths = [Transcription(size) for size in sizes]
    search = TdtSearch(model, len(sizes), max(sizes), rows.device)
    search.start(paths, rows)
    while not all(path.finish_reason for path in paths):
        search.advance()
    return paths


def _logits_along(model: TdtModel, rows: Tensor, paths: Sequence[Transcription]) -> Tensor:
    """The vocabulary's logits before each token of the paths, and at their last rows."""
    states = [rows.new_zeros(len(paths), model.state_size)]
    texts = [[model.blank, *path.tokens] for path in paths]
    for position in range(max(map(len, texts))):
        tokens = [text[min(position, len(text) - 1)] for text in texts]
        states.append(model.predict(indices(tokens, rows.device), states[-1]))
    by_path = torch.stack(states[1:], 1)
    logits = []
    for path, own_rows, own_states in zip(
        paths, rows.split([p.num_rows for p in paths]), by_path, strict=True
    ):
        read = [*(start for start, _ in path.spans), path.num_rows - 1]
        logits.append(model.join(own_rows[read], own_states[: len(read)])[:, : model.vocab_size])
    return torch.cat(logits)
