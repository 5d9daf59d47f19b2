"""Finding the speaker encoder's weights. This needs no PyTorch, so a request can be refused at once."""

from importlib.util import find_spec
from pathlib import Path

from stapes.errors import InvalidRequestError


def weights_path(load_format: str = "auto") -> Path:
    """The path of the weights. Raises InvalidRequestError if they are missing or may not be loaded."""
    if load_format == "safetensors":
        raise InvalidRequestError(
            "the voice model that tells speakers apart is a pickle, which --load-format safetensors forbids",
            param="spk",
        )
    # Not a declared dependency, since it would bring many packages that we never import.
    package = find_spec("resemblyzer")
    if package is None or package.origin is None:
        remedy = "pip install --no-deps resemblyzer==0.1.4"
        raise InvalidRequestError(f"telling speakers apart needs a voice model; run `{remedy}`", param="spk")
    return Path(package.origin).parent / "pretrained.pt"
