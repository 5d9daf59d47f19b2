"""A caller's tensor, as rows of embeddings."""

import io
import pickletools
import re
import zipfile

import numpy as np
import torch
from numpy.typing import NDArray

from stapes.errors import InvalidRequestError

# `weights_only` runs no code, but it allows other calls than these, such as one that allocates any size.
_PARTS_OF_A_TENSOR = re.compile(
    r"collections OrderedDict|torch\._utils _rebuild_(tensor_v[23]|parameter)|torch(\.storage)? \w+Storage"
    r"|torch float8\w+"
)
_LONGEST_PICKLE = 4096


def load_rows(saved: bytes, most_values: float) -> NDArray[np.float32]:
    try:
        _check_archive(saved)
        tensor = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    except Exception:  # The readers raise many kinds.
        raise InvalidRequestError(
            "the embeddings are not a tensor as torch.save writes it: one dense tensor, uncompressed"
        ) from None
    # Checked before it is copied: a view can claim far more values than its file holds.
    if isinstance(tensor, torch.Tensor) and tensor.numel() > most_values:
        raise InvalidRequestError(
            f"embeddings of shape {tuple(tensor.shape)} exceed the model's length or --max-tensor-bytes"
        )
    return embedding_rows(tensor)


def _check_archive(saved: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(saved)) as archive:
        entries = archive.infolist()
        [pickle] = [entry for entry in entries if entry.filename.lower().endswith("data.pkl")]
        unpacked = sum(entry.file_size for entry in entries)
        # PyTorch takes a file that begins otherwise for its older format, whatever follows.
        if not saved.startswith(b"PK\x03\x04") or unpacked > len(saved) or pickle.file_size > _LONGEST_PICKLE:
            raise ValueError
        for code, name, _ in pickletools.genops(archive.read(pickle)):
            if "GLOBAL" in code.name and not _PARTS_OF_A_TENSOR.fullmatch(str(name)):
                raise ValueError


def embedding_rows(tensor: object) -> NDArray[np.float32]:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise InvalidRequestError("the embeddings must be one dense tensor")
    if not tensor.is_floating_point():
        raise InvalidRequestError(f"the embeddings must be floats, not {tensor.dtype}")
    rows = tensor[0] if tensor.ndim == 3 and len(tensor) == 1 else tensor
    if rows.ndim != 2 or not rows.numel():
        raise InvalidRequestError(f"the embeddings must be (tokens, hidden size), not {tuple(tensor.shape)}")
    return rows.detach().to("cpu", torch.float32).numpy()
