"""`stapes bench serve`: its flags, checked and turned into a benchmark's configuration."""

import argparse
import asyncio
import logging
import math
import os
import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from stapes.cli.bench_args import SAMPLING_FLAGS, add_bench_flags
from stapes.errors import StapesError

if TYPE_CHECKING:
    from stapes.bench.client import Target
    from stapes.bench.load import LoadOptions
    from stapes.bench.metrics import MetricOptions
    from stapes.bench.results import OutputOptions

log = logging.getLogger(__name__)

# The default --output-len for a manifest, and for any other data set.
_MANIFEST_OUTPUT_LEN, _OUTPUT_LEN = 256, 1024
# The end of an endpoint's path that implies a back end.
_ENDPOINT_ENDINGS = {"openai-chat": "chat/completions", "openai-realtime": "realtime"}

add_arguments = add_bench_flags


def run(arguments: argparse.Namespace) -> int:
    from stapes.bench.datasets import DatasetOptions
    from stapes.bench.serve import BenchmarkConfig, run_benchmark

    for name in arguments.unused_flags:
        log.info("%s has no effect: it is not needed here", name)
    dataset = DatasetOptions(
        kind=arguments.dataset_name,
        path=arguments.dataset_path,
        subset=arguments.hf_subset,
        split=arguments.hf_split,
        streaming=not arguments.no_stream,
        shuffle=not arguments.disable_shuffle,
        oversample=not arguments.no_oversample,
        seed=arguments.seed,
        count=arguments.num_prompts,
        min_seconds=arguments.asr_min_audio_len_sec,
        max_seconds=arguments.asr_max_audio_len_sec,
        language=arguments.language,
        as_wav=arguments.audio_format == "wav",
    )
    target = _target(arguments, _MANIFEST_OUTPUT_LEN if dataset.source == "custom_audio" else _OUTPUT_LEN)
    config = BenchmarkConfig(
        target=target,
        dataset=dataset,
        load=_load_options(arguments),
        metrics=_metric_options(
            arguments, "word_delay,final_delay" if target.backend == "openai-realtime" else "ttft,tpot,itl"
        ),
        output=_output_options(arguments),
        model=arguments.model,
        served_name=arguments.served_model_name,
        tokenizer=arguments.tokenizer,
        counts_tokens=not arguments.skip_tokenizer_init,
        ready_seconds=arguments.ready_check_timeout_sec,
        warm_ups=arguments.num_warmups,
        profile=arguments.profile,
        shows_progress=not arguments.disable_tqdm,
        id_prefix=arguments.request_id_prefix or f"bench-{secrets.token_hex(4)}-",
        label=arguments.label,
        metadata=dict(arguments.metadata),
    )
    return 0 if asyncio.run(run_benchmark(config)).answered else 1


def _target(arguments: argparse.Namespace, default_output_len: int) -> "Target":
    from stapes.bench.client import BACKENDS, Target

    path = (arguments.endpoint or "").rstrip("/")
    implied = next(
        (name for name, ending in _ENDPOINT_ENDINGS.items() if path.endswith(ending)), "openai-audio"
    )
    backend = arguments.backend or implied
    if path and backend != implied:
        raise StapesError(f"{backend} needs an endpoint like {BACKENDS[backend]}, not {arguments.endpoint}")
    is_live = backend == "openai-realtime"
    if is_live and (arguments.whole_replies or arguments.audio_format != "wav"):
        raise StapesError("openai-realtime takes neither --whole-replies nor --audio-format")
    if arguments.ignore_eos and backend != "openai-chat":
        raise StapesError("--ignore-eos needs --backend openai-chat")
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    base_url = (arguments.base_url or f"http://{host}:{arguments.port}").rstrip("/").removesuffix("/v1")
    if not base_url.startswith(("http://", "https://")):
        raise StapesError("--base-url must begin with http:// or https://")
    if "@" in urlsplit(base_url).netloc or "?" in base_url:
        raise StapesError(
            "--base-url is shown in messages, so give a password with --header or OPENAI_API_KEY"
        )
    if not all(re.fullmatch(r"[\w-]+", name) and value.isprintable() for name, value in arguments.header):
        raise StapesError("--header takes NAME=VALUE")
    fields: dict[str, Any] = {name: getattr(arguments, name) for name in SAMPLING_FLAGS}
    fields |= {
        "max_completion_tokens": arguments.output_len or (None if is_live else default_output_len),
        "ignore_eos": arguments.ignore_eos or None,
    }
    if arguments.language == "auto":  # It is still scored in its own language.
        fields["language"] = None
    key = os.environ.get("OPENAI_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return Target(
        base_url=base_url,
        backend=backend,
        endpoint="/" + (arguments.endpoint or BACKENDS[backend]).lstrip("/"),
        stream=not arguments.whole_replies,
        fields=fields | arguments.extra_body,
        headers=headers | {name.lower(): value for name, value in arguments.header},
        verify=not arguments.insecure,
    )


def _load_options(arguments: argparse.Namespace) -> "LoadOptions":
    from stapes.bench.load import LoadOptions, Ramp

    ramp = arguments.ramp_up_strategy, arguments.ramp_up_start_rps, arguments.ramp_up_end_rps
    if any(ramp) and (not all(ramp) or math.inf in ramp or arguments.request_rate != math.inf):
        raise StapesError(
            "a ramp needs --ramp-up-strategy, finite --ramp-up-start-rps and --ramp-up-end-rps, "
            "and no --request-rate"
        )
    return LoadOptions(
        rate=arguments.request_rate,
        burstiness=arguments.burstiness,
        ramp=Ramp(*ramp) if any(ramp) else None,
        concurrency=arguments.max_concurrency,
        seed=arguments.seed % 2**32,
    )


def _metric_options(arguments: argparse.Namespace, default_times: str) -> "MetricOptions":
    from stapes.bench.metrics import GOODPUT_TIMES, TIMES, MetricOptions

    times = [name.strip() for name in (arguments.percentile_metrics or default_times).split(",")]
    if set(times) - set(TIMES):
        raise StapesError(
            f"--percentile-metrics takes {', '.join(TIMES)}, not {arguments.percentile_metrics}"
        )
    if not all(0 <= percentile <= 100 for percentile in arguments.metric_percentiles):
        raise StapesError("--metric-percentiles must be from 0 to 100")
    for name, ms in arguments.goodput:
        if name not in GOODPUT_TIMES or not ms.replace(".", "", 1).isdecimal():
            raise StapesError(
                f"--goodput takes {', '.join(GOODPUT_TIMES)} with milliseconds, not {name}:{ms}"
            )
    return MetricOptions(
        times, arguments.metric_percentiles, {name: float(ms) for name, ms in arguments.goodput}
    )


def _output_options(arguments: argparse.Namespace) -> "OutputOptions":
    from stapes.bench.results import OutputOptions

    if len(thresholds := arguments.timeline_itl_thresholds) != 2 or not thresholds[0] < thresholds[1]:
        raise StapesError("--timeline-itl-thresholds takes two rising numbers, such as 25,50")
    plots = arguments.plot_timeline or arguments.plot_dataset_stats
    names_destination = arguments.result_dir or arguments.result_filename
    return OutputOptions(
        result=bool(
            arguments.save_result
            or arguments.append_result
            or arguments.save_detailed
            or (names_destination and not plots)
        ),
        append=arguments.append_result,
        detailed=arguments.save_detailed,
        timeline=arguments.plot_timeline,
        dataset_stats=arguments.plot_dataset_stats,
        thresholds_ms=thresholds,
        folder=arguments.result_dir or Path(),
        filename=arguments.result_filename,
    )
