"""vLLM's and FunASR's settings that Stapes has no use for. docs/from-vllm.md lists them."""

import logging
from typing import Any

from stapes.errors import StartupError, shown

log = logging.getLogger(__name__)

# For each reason why settings have no effect: the names of the switches, and of those that take a value.
_WITHOUT_EFFECT = {
    "Stapes has one way of using a GPU": (
        "disable_custom_all_reduce",
        "swap_space cpu_offload_gb attention_backend max_cudagraph_capture_size max_seq_len_to_capture",
    ),
    "gpu_memory_utilization sizes the cache on any GPU": ("", "device_memory_utilization"),
    "compilation_config and enforce_eager decide what is compiled": ("", "optimization_level"),
    "a checkpoint's own code is never run": ("trust_remote_code", "code_revision model_impl"),
    "Stapes has one way of batching": (
        "enable_chunked_prefill async_scheduling disable_chunked_mm_input disable_cascade_attn",
        "block_size long_prefill_token_threshold num_scheduler_steps",
    ),
    "Stapes arranges its own processes": (
        "disable_frontend_multiprocessing",
        "distributed_executor_backend api_server_count max_parallel_loading_workers",
    ),
    "audio is prepared anew for each request": (
        "disable_mm_preprocessor_cache skip_mm_profiling",
        "mm_processor_cache_gb mm_processor_cache_type",
    ),
    "the checkpoint's files decide that": ("use_tqdm_on_load", "tokenizer_mode config_format runner"),
    "requests are logged only with --enable-log-requests, and never their text": (
        "disable_log_requests disable_uvicorn_access_log",
        "uvicorn_log_level max_log_len",
    ),
    "that is always so": ("enable_request_id_headers enable_prompt_tokens_details", ""),
    "Stapes has no HTML documentation pages, and always serves /openapi.json": ("disable_fastapi_docs", ""),
    "Stapes brings its own model for speech detection": ("", "vad_model"),
}
SWITCHES = {name: reason for reason, (names, _) in _WITHOUT_EFFECT.items() for name in names.split()}
VALUED = {name: reason for reason, (_, names) in _WITHOUT_EFFECT.items() for name in names.split()}

# Settings of which only some values can be honoured: those values, and the remedy for any other.
RESTRICTED: dict[str, tuple[tuple[object, ...], str]] = {
    "pipeline_parallel_size": ((1,), "split the model with tensor_parallel_size"),
    "hub": (("hf", "huggingface"), "download the model with `modelscope download`, and give its folder"),
    "kv_cache_dtype": (
        ("auto",),
        "the cache has the type of --dtype; with auto on a CPU, it is int8 for Whisper",
    ),
    "hf_token": ((), "set HF_TOKEN, which other users of the machine cannot see"),
    "hf_overrides": (("{}", {}), "edit config.json in a copy of the model's folder"),
    "override_generation_config": (("{}", {}), "edit generation_config.json in a copy of the model's folder"),
    "mm_processor_kwargs": (
        ("{}", {}),
        "audio is prepared as the checkpoint publishes it, and never cut short",
    ),
    "chat_template": ((), "put the template into a copy of the model's folder"),
    "tokenizer": ((), "put the tokenizer's files into the model's folder"),
    "enable_lora": ((False,), "merge the adapter into the checkpoint first"),
}
NAMES = (*SWITCHES, *VALUED, *RESTRICTED)


def drop_unused(given: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are Stapes' own. Each of the others gets a notice, or is refused."""
    for name, value in given.items():
        if reason := SWITCHES.get(name) or VALUED.get(name):
            log.info("%s has no effect: %s", name, reason)
        elif name in RESTRICTED and not (name == "tokenizer" and value == given.get("model")):
            _check_restricted(name, value)
    return {name: value for name, value in given.items() if name not in NAMES}


def _check_restricted(name: str, value: object) -> None:
    allowed, remedy = RESTRICTED[name]
    # To Python, True equals 1 and False equals 0.
    if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in allowed):
        what = "given" if name == "hf_token" else shown(value)  # A token must not reach the log.
        raise StartupError(f"{name} cannot be {what}; {remedy}")
