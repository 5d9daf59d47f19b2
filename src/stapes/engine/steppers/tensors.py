"""Reading a caller's saved tensor as rows of embeddings."""

import io
import pickletools
import re
import zipfile

import numpy as np
import torch
from numpy.typing import NDArray

from stapes.engine.messages import Report, Rows, TensorRequest
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.stepper import failure_from
from stapes.errors import InvalidRequestError

# `weights_only` runs no code, but it allows other calls than these, such as one that allocates any size.
_PARTS_OF_A_TENSOR = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_(tensor_v[23]|parameter)|torch(\.storage)? \w+Storage"
    r"|torch float8\w+"
)
# One tensor's pickle takes a few hundred bytes, as its values are stored beside it.
_MAX_PICKLE_BYTES = 4096


class TensorStepper:
    """Reads one tensor in each step."""

    request_type = TensorRequest

    def __init__(self, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self._waiting: dict[int, TensorRequest] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: TensorRequest) -> None:
        self._waiting[request.id] = request

    def abort(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)

    def step(self) -> list[Report]:
        request = self._waiting.pop(next(iter(self._waiting)))
        self._shared_state.set_running([request.id])
        try:
            rows = load_rows(request.saved, request.max_values)
        except Exception as error:
            return [failure_from(request.id, error)]
        return [Rows(request.id, rows.tobytes(), rows.shape[1])]


def load_rows(saved: bytes, max_values: float) -> NDArray[np.float32]:
    """Read what `torch.save` wrote. Raises InvalidRequestError unless it is one tensor of bounded size."""
    try:
        _check_archive(saved)
        tensor = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    except Exception:  # The readers raise many kinds.
        raise InvalidRequestError(
            "the embeddings are not a tensor as torch.save writes it: one dense tensor, uncompressed"
        ) from None
    # Checked before it is copied: a view can claim far more values than its file holds.
    if isinstance(tensor, torch.Tensor) and tensor.numel() > max_values:
        raise InvalidRequestError(
            f"embeddings of shape {tuple(tensor.shape)} exceed the model's length or --max-tensor-bytes"
        )
    return embedding_rows(tensor)


def _check_archive(saved: bytes) -> None:
    """Raise unless `saved` is an uncompressed archive whose pickle builds nothing but a tensor."""
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        entries = archive.infolist()
        [pickle] = [entry for entry in entries if entry.filename.lower().endswith("data.pkl")]
        unpacked = sum(entry.file_size for entry in entries)
        # PyTorch takes a file that begins otherwise for its older format, whatever follows.
        is_zip = saved.startswith(b"PK\x03\x04")
        if not is_zip or unpacked > len(saved) or pickle.file_size > _MAX_PICKLE_BYTES:
            raise ValueError
        for code, name, _ in pickletools.genops(archive.read(pickle)):
            if "GLOBAL" in code.name and not _PARTS_OF_A_TENSOR.fullmatch(str(name)):
                raise ValueError


def embedding_rows(tensor: object) -> NDArray[np.float32]:
    """A tensor of [tokens, hidden size], or a batch of one such, as float32 on the CPU."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise InvalidRequestError("the embeddings must be one dense tensor")
    if not tensor.is_floating_point():
        raise InvalidRequestError(f"the embeddings must be floats, not {tensor.dtype}")
    rows = tensor[0] if tensor.ndim == 3 and len(tensor) == 1 else tensor
    if rows.ndim != 2 or not rows.numel():
        raise InvalidRequestError(f"the embeddings must be (tokens, hidden size), not {tuple(tensor.shape)}")
    return rows.detach().to("cpu", torch.float32).numpy()
