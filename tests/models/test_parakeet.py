"""Parakeet's tokens and times beside transformers', and the checkpoints that are refused."""

import json
import shutil

import numpy as np
import pytest
import transformers

from benchmarks.gpu.ours import run_all
from stapes import LLM, StartupError
from stapes.config.engine_args import make_settings
from stapes.engine.messages import AudioRequest
from stapes.engine.startup.loader import load_engine
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio
from stapes.models.registry import open_family
from tests.random_parakeet import upstream_tokens
from tests.spoken import DOOR, KEYS, RIVER, TRAIN, samples_of

pytestmark = pytest.mark.xdist_group("parakeet")

REAL = "nvidia/parakeet-tdt-0.6b-v3"


def assert_same_as_upstream(folder, upstream, clips):
    engine, _ = load_engine(make_settings(model=folder, dtype="float32"))
    outputs = run_all(engine, [AudioRequest(Audio(clip.tobytes())) for clip in clips])
    wanted = [upstream_tokens(upstream, clip) for clip in clips]
    assert [[*zip(output.tokens, output.spans, strict=True)] for output in outputs] == wanted
    assert len({token for own in wanted for token, _ in own}) > 5


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", ["parakeet-tdt", "parakeet-ctc"])
def test_random_weights(saved, monkeypatch, name, native):
    if not native:
        monkeypatch.setattr("stapes.ops.select.chosen_kernels", lambda: None)
    speech = np.concatenate([samples_of(clip) for clip in (RIVER, TRAIN, KEYS)] * 2)
    # The lengths leave each of the stem's three convolutions an odd and an even number of frames.
    lengths = [330, 1280, 1440, 9999, 16320, 20640, 47777, 480000]
    assert_same_as_upstream(*saved(name), [speech[8000:][:length] for length in lengths])


@pytest.mark.slow
def test_real_weights():
    clips = [samples_of(clip) for clip in (DOOR, KEYS, RIVER, TRAIN)]
    upstream = transformers.ParakeetForTDT.from_pretrained(REAL)
    assert_same_as_upstream(REAL, upstream, [*clips, np.concatenate(clips)])


@pytest.mark.slow
def test_the_real_model_knows_25_languages_and_has_a_verdict_in_the_package(caplog):
    assert len(open_family(ModelFiles("parakeet")).languages) == 25
    with caplog.at_level("INFO", "stapes"), LLM("parakeet") as llm:
        assert llm.transcribe(RIVER.path, language="en").text == RIVER.text
    assert "Self-check passed" in caplog.text
    assert "Checking the approximations" not in caplog.text


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"durations": []}, "durations"),
        ({"blank_token_id": 9000}, "outside the vocabulary"),
        ({"encoder_config": {"subsampling_factor": 4}}, "subsampling_factor is 4"),
        ({"encoder_config": {"conv_kernel_size": 8}}, "conv_kernel_size"),
        ({"encoder_config": None}, "config"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_with_the_reason(saved, tmp_path, change, complaint):
    config = shutil.copytree(saved("parakeet-tdt")[0], tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=complaint):
        open_family(ModelFiles(str(config.parent)))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"fold": "on"}, "nothing to fold"),
        pytest.param({"tensor_parallel_size": 2}, "ranks", marks=pytest.mark.slow),
    ],
)
def test_settings_that_it_cannot_have_are_refused(saved, settings, complaint):
    with pytest.raises(StartupError, match=complaint):
        LLM(str(saved("parakeet-tdt")[0]), **settings)
