"""Times one engine on random weights: generate ENGINE JOB. It adds its seconds to the job's file."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.audio import decode_audio

Clips = list[np.ndarray]
Run = Callable[[Clips], None]
# For the engines that pad a batch. They get the clips sorted by length.
BATCH = 16


def _with_llm(module: Any, job: dict[str, Any], folder: str, **settings: Any) -> Callable[[list[Any]], None]:
    llm = module.LLM(folder, load_format="dummy", max_model_len=1024, **settings)
    params = module.SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True)

    def run(prompts: list[Any]) -> None:
        results = llm.generate(prompts, params, use_tqdm=False)
        assert {len(result.outputs[0].token_ids) for result in results} == {job["tokens"]}

    return run


def _prompts(job: dict[str, Any], clips: Clips) -> list[dict[str, Any]]:
    return [{"prompt": job["prompt"], "multi_modal_data": {"audio": (clip, 16000)}} for clip in clips]


def load_stapes(job: dict[str, Any]) -> Run:
    import stapes

    run = _with_llm(stapes, job, job["folder"])
    return lambda clips: run(_prompts(job, clips))


def load_vllm(job: dict[str, Any]) -> Run:
    import vllm

    if job["model"] == "qwen3-asr":
        run = _with_llm(
            vllm,
            job,
            job["folder"],
            dtype=job["dtype"],
            limit_mm_per_prompt={"audio": 1},
            skip_mm_profiling=True,
        )
        return lambda clips: run(_prompts(job, clips))
    # As FunASR runs it: its own encoder first, and then vLLM on the embeddings.
    run = _with_llm(vllm, job, f"{job['folder']}/Qwen3-0.6B", dtype=job["dtype"], enable_prompt_embeds=True)
    saved = torch.load(Path(job["folder"], "embeddings.pt"))
    return lambda clips: run([{"prompt_embeds": saved[len(clip)]} for clip in clips])


def _random(build: Callable[[], Any], job: dict[str, Any]) -> Any:
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = build().eval()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.03, 0.03)
    return model.to(getattr(torch, job["dtype"]))


def _in_batches(run: Run) -> Run:
    def run_all(clips: Clips) -> None:
        for first in range(0, len(clips), BATCH):
            run(sorted(clips, key=len)[first : first + BATCH])

    return run_all


def load_transformers(job: dict[str, Any]) -> Run:
    from transformers import AutoConfig, Qwen3ASRForConditionalGeneration, Qwen3ASRProcessor

    model = _random(lambda: Qwen3ASRForConditionalGeneration(AutoConfig.from_pretrained(job["folder"])), job)
    processor = Qwen3ASRProcessor.from_pretrained(job["folder"])

    def run(clips: Clips) -> None:
        inputs = processor(
            [job["prompt"]] * len(clips), clips, padding=True, padding_side="left", return_tensors="pt"
        )
        model.generate(
            **inputs.to(model.dtype),
            do_sample=False,
            min_new_tokens=job["tokens"],
            max_new_tokens=job["tokens"],
            pad_token_id=0,
        )

    return _in_batches(run)


def load_funasr(job: dict[str, Any]) -> Run:
    import yaml
    from funasr.frontends.wav_frontend import WavFrontend
    from funasr.models.fun_asr_nano.model import FunASRNano
    from transformers import AutoTokenizer

    config = yaml.safe_load(Path(job["folder"], "config.yaml").read_text())
    decoder = f"{job['folder']}/Qwen3-0.6B"
    model = _random(
        lambda: FunASRNano(**config, llm_conf={"init_param_path": decoder}, input_size=560),
        job | {"dtype": "float32"},
    )
    tools = {
        "tokenizer": AutoTokenizer.from_pretrained(decoder),
        "frontend": WavFrontend(**config["frontend_conf"]),
    }
    limits = {
        "max_length": job["tokens"],
        "llm_kwargs": {"min_new_tokens": job["tokens"], "do_sample": False, "eos_token_id": 0},
    }
    prepare, embeddings = model.inference_prepare, {}

    def timed_prepare(conversations: list[Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = prepare(conversations, *arguments, **options)
        job["encoder_seconds"] += time.perf_counter() - start
        embeddings[len(conversations[0][1]["audio"])] = result[0][0]
        return result

    model.inference_prepare = timed_prepare
    model.llm.config.pad_token_id = 0

    def run(clips: Clips) -> None:
        model.inference(
            [*map(torch.from_numpy, clips)], **tools, **limits, device="cpu", bf16=job["dtype"] == "bfloat16"
        )
        torch.save(embeddings, Path(job["folder"], "embeddings.pt"))

    return _in_batches(run)


def main() -> None:
    engine, path = sys.argv[1], Path(sys.argv[2])
    job = json.loads(path.read_text())
    run = globals()[f"load_{engine}"](job)
    clips = []
    for name in job["clips"]:
        with open(name, "rb") as file:
            clips.append(decode_audio(file))
    with torch.no_grad():
        run([clips[0][1000:17000], clips[0][2000:20000]])  # A warm-up that no cache can use later.
        if engine == "funasr":
            job["encoder_seconds"] = 0  # Leave out those of the warm-up.
        start = time.perf_counter()
        run(clips)
    job["seconds"][engine] = time.perf_counter() - start
    if engine == "vllm":  # It began from funasr's embeddings, if there were any.
        job["seconds"][engine] += job["encoder_seconds"]
    path.write_text(json.dumps(job))


if __name__ == "__main__":
    main()
