"""vLLM's common flags, each with what to do here. They are refused, since several differ in unit or scope.

docs/guides/vllm.md lists all of it.
"""

from collections.abc import Sequence

from pdserve.cli.usage import UsageError, split_flags

ADVICE = {
    "use --context-length": "--max-model-len",
    "use --max-running-requests": "--max-num-seqs",
    "use --chunked-prefill-size, which counts prompt tokens only": "--max-num-batched-tokens",
    "use --mem-fraction-static, which leaves out activations": "--gpu-memory-utilization",
    "use --max-total-tokens": "--kv-cache-memory-bytes --num-gpu-blocks-override",
    "use --page-size": "--block-size",
    "use --quantization": "-q",
    "use --tp-size": "-tp",
    "use --pp-size": "-pp",
    "use --dp-size": "-dp",
    "use --ep-size": "--enable-expert-parallel -ep",
    "use --dist-init-addr HOST:PORT": "--master-addr --master-port",
    "use --tokenizer-path": "--tokenizer",
    "use --revision, which holds for the model's tokenizer too": "--tokenizer-revision",
    "use --random-seed": "--seed",
    "use --sampling-defaults openai for `vllm`, and leave `auto` out": "--generation-config",
    "use --disable-cuda-graph": "--enforce-eager",
    "use --disable-radix-cache": "--no-enable-prefix-caching",
    "use --disable-overlap-schedule": "--no-async-scheduling",
    "use --grammar-backend": "--guided-decoding-backend --structured-outputs-config",
    "use `pdserve prefill` and `pdserve decode`, with --transfer-backend": "--kv-transfer-config",
    "use --speculative-algorithm for its method, --speculative-draft-model-path and --speculative-num-steps": """
        --speculative-config -sc""",
    "use --cors-allowed-origins": "--allowed-origins",
    "use --log-requests": "--enable-log-requests",
    "use --log-level": "--uvicorn-log-level",
    "set HF_TOKEN": "--hf-token",
    "use --json-model-override-args": "--hf-overrides --rope-scaling --rope-theta --disable-sliding-window",
    "edit the model's generation_config.json": "--override-generation-config",
    "leave it out, since this is the default": """--enable-prefix-caching --enable-chunked-prefill --async-scheduling
        --enable-auto-tool-choice --enable-prompt-tokens-details --disable-log-requests --language-model-only""",
    "leave it out, since the template decides": "--chat-template-content-format",
    "leave it out, since pdserve has no such setting": """--swap-space --distributed-executor-backend
        --compilation-config --max-logprobs --logprobs-mode""",
}


def refuse_flags(words: Sequence[str]) -> None:
    """Raises UsageError, with our spelling, for any of vLLM's flags among `words`."""
    advice_for = {flag: advice for advice, flags in ADVICE.items() for flag in flags.split()}
    problems = []
    for given in split_flags(words):
        # vLLM also takes underscores, and a JSON value's keys after a dot.
        flag = given.flag.partition(".")[0].replace("_", "-")
        if flag in advice_for:
            problems.append(f"{given.flag} is vLLM's flag: {advice_for[flag]}")
    if problems:
        raise UsageError(". ".join(problems))
