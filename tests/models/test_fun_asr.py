"""Fun-ASR-Nano's times, and FunASR's own code on top of Stapes."""

import base64
import itertools
import shutil
import sys

import numpy as np
import pytest
import tiktoken
import torch

import stapes
from stapes import LLM, render
from stapes.models.files import ModelFiles
from stapes.models.fun_asr.ctc import CtcVocabulary, force_align
from stapes.models.interfaces import PromptContext
from stapes.models.prompt import Audio
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from stapes.speech.options import make_options
from tests.models.folders import renamed
from tests.models.upstream import clip, fun_asr_embeddings, greedy
from tests.random_llms import FUN_ASR


@pytest.mark.parametrize("labels", [[5], [5, 6, 7], [5, 5, 6], [5, 5, 5, 5]])
def test_alignment_is_the_best_of_all_paths(labels):
    by_label = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)
    runs = {
        path: [
            (label, [row for row, _ in run])
            for label, run in itertools.groupby(enumerate(path), lambda p: p[1])
            if label
        ]
        for path in itertools.product({0, *labels}, repeat=6)
    }
    fitting = [path for path in runs if [label for label, _ in runs[path]] == labels]
    best = max(fitting, key=lambda path: by_label[range(6), path].sum(), default=None)
    wanted = [(rows[0], rows[-1] + 1) for _, rows in runs[best]] if best else []
    assert force_align(by_label[:, [0, *labels]], labels) == wanted


def test_text_is_split_as_tiktoken_splits_it(tmp_path):
    tokens = [
        *(bytes([i]) for i in range(256)),
        b"he",
        b" t",
        b" the",
        b"ll",
        b"\xe4\xbd",
        "你".encode(),
        b"re",
    ]
    (tmp_path / "v").write_text(
        "".join(f"{base64.b64encode(t).decode()} {i}\n" for i, t in enumerate(tokens))
    )
    pattern = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
    theirs = tiktoken.Encoding(
        "v", pat_str=pattern, mergeable_ranks={t: i for i, t in enumerate(tokens)}, special_tokens={}
    )
    text = "Hello there, the 你好 they're  12"
    assert CtcVocabulary(tmp_path / "v").pieces(text) == [tokens[i] for i in theirs.encode(text)]


def test_times_come_from_the_ctc_head_where_there_is_one(saved):
    from funasr.frontends.wav_frontend import WavFrontend

    folder, model = saved("fun-asr-ctc")
    samples, family = clip(5), open_family(ModelFiles(str(folder)))
    tokens = [*family.tokenizer.encode("a German b"), family.stop_tokens[0]]
    ours = family.build(family.checkpoint(), make_backend(Precision()))
    [align] = ours.encode([Audio(samples.tobytes())]).aligners
    features = WavFrontend(**FUN_ASR["frontend_conf"])(torch.from_numpy(samples)[None], [len(samples)])
    logprobs = model.ctc.log_softmax(model.ctc_decoder(*model.audio_encoder(*features))[0])[0]
    labels = model.ctc_tokenizer.encode("a German b")
    spans = force_align(logprobs[:, [model.blank_id, *labels]].numpy(), labels)
    offsets = itertools.accumulate((len(family.tokenizer.token_bytes(t)) for t in tokens[:-2]), initial=0)
    assert align(tokens) == [
        960 * row for row in (*(spans[at][0] for at in offsets), spans[-1][1], spans[-1][1])
    ]


@pytest.mark.parametrize(("name", "timed"), [("fun-asr-ctc", True), ("fun-asr", False)])
def test_without_it_times_are_declared_to_be_estimates(saved, name, timed):
    with LLM(saved(name)[0], dtype="float32") as llm:
        transcript = llm.transcribe(clip(5), max_completion_tokens=12, fallback=False)
    assert transcript.timed == timed
    assert 0 <= transcript.words[0].start < transcript.words[-1].end <= 5
    assert ("are estimated" in render(transcript, "verbose_json")) != timed
    assert "are estimated" not in render(transcript, "json")


def test_its_mark_for_a_pause_becomes_a_space(saved):
    prompts, token_bytes = open_family(ModelFiles(str(saved("fun-asr")[0]))).prompts(), []
    for data in (b"one", b" /", b"s", b"il", b"two", b"/silk"):
        token_bytes.append(data)
        prompts.tidy(token_bytes)
    assert (b"".join(token_bytes), len(token_bytes)) == (b"one two/silk", 6)


def test_the_layout_for_vllm_is_the_same_model(saved):
    def tokens_of(name, **settings):
        with LLM(saved(name)[0], dtype="float32", **settings) as llm:
            transcript = llm.transcribe(clip(2), max_completion_tokens=8, fallback=False, hotwords="Stapes")
        return transcript.prompt_tokens, transcript.tokens

    assert tokens_of("fun-asr-vllm", load_format="safetensors") == tokens_of("fun-asr")


MULTILINGUAL = """
    zh 中文 en 英文 yue 粤语 ja 日文 ko 韩文 vi 越南语 id 印尼语 th 泰语 ms 马来语 fil 菲律宾语 ar 阿拉伯语
    hi 印地语 bg 保加利亚语 hr 克罗地亚语 cs 捷克语 da 丹麦语 nl 荷兰语 et 爱沙尼亚语 fi 芬兰语 el 希腊语
    hu 匈牙利语 ga 爱尔兰语 lv 拉脱维亚语 lt 立陶宛语 mt 马耳他语 pl 波兰语 pt 葡萄牙语 ro 罗马尼亚语
    sk 斯洛伐克语 sl 斯洛文尼亚语 sv 瑞典语
"""


def test_each_of_the_31_languages_is_asked_for_as_upstream_asks(saved, tmp_path):
    original, model = saved("fun-asr")
    family = renamed(original, tmp_path / "Fun-ASR-MLT-Nano-2512")
    prompts, words = family.prompts(), MULTILINGUAL.split()
    assert len(words) == 2 * 31
    for code, name in zip(words[::2], words[1::2], strict=True):
        languages = make_options(language=code).languages
        assert make_options(language=name).languages == languages
        assert prompts.check("transcribe", languages) == []
        before_audio = prompts.build(Audio(b""), "transcribe", languages, PromptContext())[0]
        assert family.tokenizer.decode(before_audio.ids).endswith("user\n" + model.get_prompt([], name))


@pytest.mark.parametrize(
    ("name", "language", "warnings"),
    [
        ("Fun-ASR-Nano-2512", "ja", []),
        ("Fun-ASR-Nano-2512", "ga", ["only the multilingual (MLT) checkpoint was trained on Irish"]),
        ("Fun-ASR-MLT-Nano-2512", "de", ["no published Fun-ASR-Nano checkpoint was trained on German"]),
        ("model", "ga", []),
    ],
)
def test_a_language_is_warned_of_only_if_the_checkpoint_lacks_it(saved, tmp_path, name, language, warnings):
    prompts = renamed(saved("fun-asr")[0], tmp_path / name).prompts()
    assert prompts.check("transcribe", [language]) == warnings


def test_float16_gives_way_to_bfloat16(saved, caplog):
    with caplog.at_level("INFO", "stapes"), LLM(saved("fun-asr")[0], dtype="fp16"):
        assert "overflows in float16" in caplog.text
        assert "bfloat16, folding off" in caplog.text


def test_funasrs_vllm_class_runs_with_stapes_in_place_of_vllm(saved, tmp_path, monkeypatch):
    from funasr.models.fun_asr_nano.inference_vllm import FunASRNanoVLLM

    original, model = saved("fun-asr")
    monkeypatch.setitem(sys.modules, "vllm", stapes)
    monkeypatch.setitem(sys.modules, "vllm.inputs", stapes.inputs)
    theirs = FunASRNanoVLLM(str(shutil.copytree(original, tmp_path / "model")), device="cpu", dtype="fp32")
    decoded, decode = [], theirs.tokenizer.decode
    monkeypatch.setattr(
        theirs.tokenizer, "decode", lambda ids, *a, **k: decoded.append(ids) or decode(ids, *a, **k)
    )
    with theirs.vllm_engine:
        [result] = theirs.generate([clip(2)], hotwords=["Stapes"], max_new_tokens=10)
    assert (
        decoded[-1]
        == greedy(model.llm, 10, inputs_embeds=fun_asr_embeddings(model, original, clip(2), ["Stapes"]))[0]
    )
    assert result["key"] == "sample_0"
    assert result["text"]
