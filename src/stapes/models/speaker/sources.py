"""Finding the speaker models' files, and fetching them. This needs no PyTorch."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from stapes.config.engine import DEFAULT_SPEAKER_MODEL, EngineSettings
from stapes.errors import StapesError, StartupError
from stapes.models.files import ModelFiles
from stapes.models.speaker.config import VoiceModel
from stapes.utils.files import cache_folder, replacing

log = logging.getLogger(__name__)

SEGMENTATION = "onnx-community/pyannote-segmentation-3.0"
# The weight files of the published CAM++ checkpoints. The first is the default's.
CAMPPLUS_FILES = (
    "campplus_cn_en_common.pt",
    "campplus_cn_common.bin",
    "campplus_cn_3dspeaker.bin",
    "campplus_voxceleb.bin",
)
# The thresholds of the clustering were set on these very weights.
_DEFAULT_SHA256 = "92f29b94e6948786a26778c9e302525d185bb08c8b9f5252ed98776902840199"
_MODELSCOPE_NAME = re.compile(r"(iic|damo)/\w[\w.-]*")  # its makers' accounts there
_TIMEOUT_SECONDS = 10
_MAX_BYTES = 64 << 20  # A checkpoint has 28 MB.


@dataclass(frozen=True)
class SpeakerFiles:
    voice_model: VoiceModel
    voices: Path
    segmentation: Path | None


def is_default(settings: EngineSettings) -> bool:
    return settings.spk_model in (DEFAULT_SPEAKER_MODEL, "cam++")  # The second is FunASR's name.


def find_speaker_files(settings: EngineSettings) -> SpeakerFiles:
    """Fetch what is missing, and log what stands in for a default that cannot be had.

    Raises StartupError if there is no voice model.
    """
    voice_model, voices = _find_voice_model(settings)
    try:
        segmentation = ModelFiles(SEGMENTATION, cache=settings.download_dir).require("onnx/model.onnx")
    except StartupError as error:
        log.warning("Speakers will change only at pauses and between sentences: %s", error)
        segmentation = None
    return SpeakerFiles(voice_model, voices, segmentation)


def _find_voice_model(settings: EngineSettings) -> tuple[VoiceModel, Path]:
    name = settings.spk_model
    if name == "resemblyzer":
        return "resemblyzer", _resemblyzer()
    if not is_default(settings):
        if _MODELSCOPE_NAME.fullmatch(name) and not os.path.isdir(name):
            return "campplus", _from_modelscope(name, CAMPPLUS_FILES, settings)
        return "campplus", ModelFiles(name, cache=settings.download_dir).require(*CAMPPLUS_FILES)
    try:
        return "campplus", _from_modelscope(DEFAULT_SPEAKER_MODEL, CAMPPLUS_FILES[:1], settings)
    except StartupError as error:
        problem = f"{error}. Download it elsewhere, and give its folder as --spk-model"
    try:
        path = _resemblyzer()
    except StartupError as error:
        raise StartupError(f"{problem}. As for the stand-by, {error}") from None
    log.warning("Resemblyzer stands by to tell speakers apart, and is less accurate than CAM++: %s", problem)
    return "resemblyzer", path


def _resemblyzer() -> Path:
    # Not a declared dependency, since it would bring many packages that we never import.
    package = find_spec("resemblyzer")
    if package is None or package.origin is None:
        raise StartupError("Resemblyzer is not installed; run `pip install --no-deps resemblyzer==0.1.4`")
    return Path(package.origin).parent / "pretrained.pt"


def _from_modelscope(name: str, filenames: tuple[str, ...], settings: EngineSettings) -> Path:
    """The first of the files that is in the cache, or else the first that can be downloaded."""
    from huggingface_hub import constants

    root = Path(settings.download_dir).expanduser() if settings.download_dir else cache_folder()
    paths = [root / "modelscope" / name / filename for filename in filenames]
    if cached := next(filter(os.path.isfile, paths), None):
        return cached
    if constants.HF_HUB_OFFLINE:
        raise StartupError(f"{name} is not in the cache, and HF_HUB_OFFLINE forbids downloads")
    for path in paths:
        if (content := _download(name, path.name)) is None:
            continue
        if name == DEFAULT_SPEAKER_MODEL and hashlib.sha256(content).hexdigest() != _DEFAULT_SHA256:
            raise StartupError(f"{name} came from ModelScope with the wrong checksum")
        try:
            with replacing(path) as file:
                file.write(content)
        except StapesError as error:
            raise StartupError(str(error)) from None
        return path
    raise StartupError(f"ModelScope has no CAM++ checkpoint under the name {name}")


def _download(name: str, filename: str) -> bytes | None:
    """Return None if the hub has no such file."""
    endpoint = os.environ.get("MODELSCOPE_ENDPOINT", "").rstrip("/") or "https://www.modelscope.cn"
    url = f"{endpoint}/api/v1/models/{name}/repo?Revision=master&FilePath={filename}"
    log.info("Fetching %s of %s from ModelScope", filename, name)
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content: bytes = response.read(_MAX_BYTES)
            if getattr(response, "length", None):
                raise HTTPException("the download is incomplete")
            return content
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, HTTPError) and error.code == HTTPStatus.NOT_FOUND:
            return None
        reason = getattr(error, "reason", error)
        raise StartupError(f"{name} could not be downloaded from ModelScope: {reason}") from None
