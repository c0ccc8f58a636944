"""SGLang's flags, values and variables, as data. docs/guides/sglang.md lists it, and `translate.py` applies it."""

from pdserve.cli.sglang.translate import FlagTranslator

UNCHUNKED = ("-1", "0")  # values of --chunked-prefill-size. A step then holds SGLang's default --max-prefill-tokens.

WORKER = FlagTranslator(
    aliases={
        "--model": "--model-path",
        "--tp-size": "--tp --tensor-parallel-size",
        "--pp-size": "--pp --pipeline-parallel-size",
        "--dp-size": "--dp --data-parallel-size",
        "--ep-size": "--ep --expert-parallel-size",
        "--mem-fraction-static": "--mem-fraction --mem-frac",
        "--context-length": "--context-len",
        "--chunked-prefill-size": "--chunked-prefill",
        "--disable-radix-cache": "--disable-radix",
        "--disable-cuda-graph": "--disable-decode-cuda-graph",
        "--dist-init-addr": "--nccl-init-addr",
        "--transfer-backend": "--disaggregation-transfer-backend",
        "--ib-device": "--disaggregation-ib-device",
        "--bootstrap-port": "--disaggregation-bootstrap-port",
        "--lb-url": "--pdlb-url",
        "--speculative-algorithm": "--speculative-algo",
        "--speculative-draft-model-path": "--speculative-draft-model",
    },
    implied={"--disaggregation-ib-device": "--transfer-backend mooncake"},
    sizes="--context-length --max-total-tokens",
    upper_case="--speculative-algorithm",
    values={
        "--dtype half": "--dtype float16",
        "--dtype float": "--dtype float32",
        "--kv-cache-dtype fp8_e4m3": "--kv-cache-dtype fp8",
        "--kv-cache-dtype bf16": "--kv-cache-dtype bfloat16",
        "--model-impl sglang": "--model-impl pdserve",
        "--model-impl vllm": "--model-impl pdserve",
        "--load-format safetensors": "--load-format auto",
        **{f"--chunked-prefill-size {value}": "--chunked-prefill-size 16384" for value in UNCHUNKED},
        "--num-reserved-decode-tokens 0": "--num-reserved-decode-tokens 1",
        "--attention-backend torch_native": "--attention-backend reference",
        "--attention-backend intel_amx": "--attention-backend cpu",
        "--transfer-backend mooncake_tcp": "--transfer-backend mooncake --transfer-protocol tcp",
        "--speculative-algorithm EAGLE": "--speculative-algorithm NEXTN",
        "--speculative-algorithm AUTO": "--speculative-algorithm auto",
        "--speculative-algorithm NONE": "--speculative-algorithm none",
    },
    unused={
        "Always so": """--enable-metrics --enable-metrics-for-all-schedulers --enable-cache-report --enable-mixed-chunk
            --disaggregation-enable-kv-checksum --disaggregation-decode-enable-radix-cache
            --enable-priority-scheduling""",
        "No code of a model's ever runs": "--trust-remote-code",
        "Workers learn it when they pair": """--disaggregation-decode-tp --disaggregation-decode-dp
            --disaggregation-prefill-pp""",
        "Start-up": """--skip-server-warmup --warmups --soft-watchdog-timeout --dist-timeout
            --nccl-port --sleep-on-idle --numa-node --enable-p2p-check --weight-loader-* --model-loader-extra-config""",
        "Scheduling": """--max-prefill-tokens --prefill-max-requests --schedule-policy --schedule-conservativeness
            --load-balance-method --prefill-round-robin-balance --num-continuous-decode-steps --scheduler-recv-interval
            --pp-max-micro-batch-size --max-micro-batch-size --enable-dynamic-chunking
            --disaggregation-decode-polling-interval""",
        "Caches": """--radix-eviction-policy --swa-full-tokens-ratio --disable-hybrid-swa-memory
            --disable-chunked-prefix-cache --mamba-full-memory-ratio""",
        "Kernels and graphs": """--cuda-graph-* --disable-cuda-graph-padding --disable-prefill-cuda-graph
            --disable-piecewise-cuda-graph --enable-torch-compile --torch-compile-max-bs --sampling-backend
            --prefill-attention-backend --decode-attention-backend --triton-attention-* --flashinfer-*
            --disable-flashinfer-* --enable-flashinfer-* --mamba-backend --fp8-gemm-backend""",
        "Collectives": """--disable-custom-all-reduce --enable-nccl-nvls --enable-symm-mem --enable-mscclpp
            --enable-dp-lm-head --enable-two-batch-overlap --enable-single-batch-overlap""",
        "Placement of experts": """--moe-a2a-backend --moe-runner-backend --moe-dense-tp-size --enable-ep-moe
            --enable-deepep-moe --deepep-* --enable-eplb --eplb-* --ep-num-redundant-experts --ep-dispatch-algorithm
            --init-expert-location --disable-shared-experts-fusion""",
        "Drafts are a chain, and not a tree": """--speculative-eagle-topk --speculative-ngram-min-bfs-breadth
            --speculative-ngram-max-bfs-breadth""",
        "A draft is accepted only if it is the token that would have come": """--speculative-accept-threshold-*
            --speculative-use-rejection-sampling --speculative-use-block-verification""",
        "The length of drafts adapts by default": "--speculative-adaptive*",
        "The drafter's kernels, cache and vocabulary": """--speculative-attention-mode --speculative-*-backend
            --speculative-draft-kv-cache-dtype --speculative-draft-window-size --speculative-draft-sink-size
            --speculative-token-map --enable-multi-layer-eagle""",
        "Looking up n-grams": """--speculative-ngram-match-type --speculative-ngram-max-trie-depth
            --speculative-ngram-capacity""",
        "Tokenizing": "--*tokenizer-worker-num --enable-tokenizer-batch-encode",
        "Logs": """--log-level-http --log-requests-* --decode-log-interval --show-time-cost
            --enable-request-time-stats-logging --collect-tokens-histogram --bucket-* --crash-dump-folder""",
    },
    neutral="""--gpu-id-step=1 --cpu-offload-gb=0 --attn-dp-size=1 --attn-cp-size=1 --dcp-size=1 --moe-dp-size=1
        --weight-version=default --tokenizer-mode=auto --tokenizer-mode=hf --mamba-ssm-dtype=float32
        --speculative-draft-model-quantization=unquant --speculative-draft-load-format=auto""",
    refused={
        "that algorithm; there are NGRAM, STANDALONE, EAGLE3 and NEXTN": """--speculative-algorithm=DFLASH
            --speculative-algorithm=DSPARK --speculative-algorithm=UNO --speculative-algorithm=FROZEN_KV_MTP
            --speculative-dflash-* --speculative-dspark-* --speculative-domino-* --uno-lora-path""",
        "drafts from an external corpus": "--speculative-ngram-external-*",
        "another format for the draft model than --load-format": "--speculative-draft-load-format",
        "LoRA": "--enable-lora* --lora-* --max-lora* --max-loaded-loras --max-host-loras --max-device-loras",
        "other ways to quantize than --quantization": "--quantize-and-serve --torchao-config --modelopt-*",
        "KV scales in a file of their own; the checkpoint's are used": "--quantization-param-path",
        "that type of pool": """--kv-cache-dtype=fp8_e5m2 --kv-cache-dtype=mxfp8 --kv-cache-dtype=*fp4*
            --mamba-ssm-dtype""",
        "a hierarchical or external cache": """--enable-hierarchical-cache --enable-hicache --hicache-* --enable-lmcache
            --disaggregation-decode-enable-offload-kvcache --kv-events-config""",
        "multimodal input": "--enable-multimodal --mm-* --limit-mm-data-per-request --encoder-* --language-only",
        "embeddings, hidden states or routed experts as output": """--is-embedding --enable-return-*
            --skip-tokenizer-init""",
        "custom logit processors": "--enable-custom-logit-processor",
        "finer rules for whitespace in JSON": """--constrained-json-whitespace-pattern
            --constrained-json-max-whitespace-cnt""",
        "that transfer backend; there are mooncake, nixl, ascend and tcp": "--transfer-backend=mori",
        "those kernels; there are flashinfer and triton": """--attention-backend=fa[34] --attention-backend=flashmla
            --attention-backend=trtllm_* --attention-backend=cutlass_mla --attention-backend=aiter
            --attention-backend=ascend --attention-backend=[dn]sa --attention-backend=flex_attention""",
        "that device": "--device=xpu --device=hpu --device=mps",
        "other checkpoints than safetensors": """--load-format=pt --load-format=gguf --load-format=bitsandbytes
            --load-format=sharded_state --load-format=remote*""",
        "offloading or updating weights": """--cpu-offload-gb --offload-* --kt-* --enable-memory-saver
            --weight-version""",
        "context parallelism": "--attn-cp-size --dcp-size --enable-prefill-cp --enable-nsa-prefill-context-parallel",
        "replicas beyond --dp-size and --enable-dp-attention": "--attn-dp-size --moe-dp-size --elastic-ep-*",
        "steps between GPUs; CUDA_VISIBLE_DEVICES chooses them": "--gpu-id-step",
        "a download folder of its own; HF_HUB_CACHE sets one": "--download-dir",
        "changes to a model's templates or defaults by flag": """--preferred-sampling-params --completion-template
            --default-chat-template-kwargs --hf-chat-template-name""",
        "other tokenizers than the fast one of transformers": "--tokenizer-mode",
        "other implementations of a model": "--model-impl=mindspore --model-impl=terratorch",
        "other numerics": """--enable-deterministic-inference --enable-fp32-lm-head --enable-tf32-matmul
            --enable-quant-communications --deepep-dispatcher-output-dtype=*fp[48]
            --deepep-dispatcher-output-dtype=int8""",
        "attention over chunks of the context": "--*attention-backend=dual_chunk_flash_attn",
        "random routing to experts": "--ep-dispatch-algorithm=fake",
        "serving low priorities first": "--schedule-low-priority-values-first",
        "truncated prompts": "--allow-auto-truncate",
        "that form of role switch; use POST /role or --auto-balance": "--enable-pd-role-switch",
        "TLS, gRPC, a second key or a tool server": "--ssl-* --grpc-* --admin-api-key --tool-server",
        "tracing over gRPC; use --otlp-endpoint": "--enable-trace --otlp-traces-*",
        "configuration files": "--config",
    },
)

BALANCER = FlagTranslator(
    aliases={
        "--request-timeout": "--timeout --request-timeout-secs",
        "--heartbeat-timeout": "--health-check-timeout-secs",
        "--attempts": "--retry-max-retries",
        "--queue-timeout": "--queue-timeout-secs",
        "--drain-timeout": "--shutdown-grace-period-secs",
    },
    values={
        "--disable-retries": "--attempts 1",
        "--attempts 0": "--attempts 1",
        "--drain-timeout 0": "--drain-timeout 1",
        "--policy po2": "--policy power_of_two",
        "--prefill-policy po2": "--prefill-policy power_of_two",
        "--decode-policy po2": "--decode-policy power_of_two",
    },
    unused={
        "Always so": "--pd-disaggregation --mini-lb --enable-igw",
        "Workers choose the replica": "--dp-aware",
        "Workers may come at any time": "--worker-startup-timeout-secs --worker-startup-check-interval",
        "Health is checked twice a second": """--health-check-interval-secs --health-check-endpoint
            --health-failure-threshold --health-success-threshold --disable-health-check --disable-circuit-breaker
            --cb-*""",
        "A retry goes at once": "--retry-*-backoff-ms --retry-backoff-multiplier --retry-jitter-factor",
        "The record of prefixes follows each worker's pool": "--eviction-interval* --max-tree-size",
        "Hits and load are weighed in time": "--cache-threshold --balance-abs-threshold --balance-rel-threshold",
        "They tune what is refused below": "--max-idle-secs --assignment-mode --bucket-adjust-interval-secs",
        "Workers tokenize and parse": """--model-path --tokenizer-path --tokenizer-cache-* --chat-template
            --reasoning-parser --tool-call-parser""",
        "Logs and metrics": "--log-dir --request-id-headers --prometheus-duration-buckets",
    },
    neutral="""--max-concurrent-requests=-1 --max-concurrent-requests=0 --backend=sglang --history-backend=memory
        --history-backend=none""",
    refused={
        "balancing of workers that do both prefill and decode": "--worker-urls",
        "that policy": "--policy=manual --*-policy=manual --*-policy=bucket",
        "rate limits": "--rate-limit-tokens-per-second",
        "that form of service discovery; use --k8s-selector": """--service-discovery* --selector
            --prefill-selector --decode-selector""",
        "other backends, stored responses or MCP": """--backend --history-backend
            --oracle-* --postgres-* --redis-* --mcp-config-path""",
        "TLS or other access control than the two keys": """--tls-* --client-*-path --ca-cert-paths
            --jwt-* --control-plane-*""",
        "tracing over gRPC; use --otlp-endpoint": "--enable-trace --otlp-traces-*",
    },
)

VARIABLES = {
    "SGLANG_NUM_RESERVED_DECODE_TOKENS": "num_reserved_decode_tokens",
    "SGLANG_HEALTH_CHECK_TIMEOUT": "health_check_timeout",
}
HOST_VARIABLES = ("SGLANG_HOST_IP", "HOST_IP", "SGLANG_LOCAL_IP_NIC")  # the first that is set gives --advertise-host
HEARTBEAT_VARIABLES = {  # with their defaults. Their product is --heartbeat-timeout.
    "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "5",
    "SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE": "2",
}
UNUSED_VARIABLES = (
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT",  # this and the next two would fail a request for having queued
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT",
    "SGLANG_REQ_WAITING_TIMEOUT",
    "SGLANG_DISAGGREGATION_THREAD_POOL_SIZE",
    "SGLANG_DISAGGREGATION_QUEUE_SIZE",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",  # a longer --context-length is refused by name
)
MODELSCOPE_VARIABLES = ("SGLANG_USE_MODELSCOPE", "VLLM_USE_MODELSCOPE")  # there, a hub name may be another model

# Patterns for values, in any case.
OFF, ON, ZERO, NEGATIVE = "false|0|no|n", "true|1|yes|y", r"0*\.?0*", r"-[0-9.]+"
REFUSED_VARIABLES = {  # each with the values that ask for nothing, and what any other asks for
    "SGLANG_DISAGGREGATION_NIXL_BACKEND": ("UCX", "other NIXL plugins than UCX"),
    "DISAGGREGATION_TEST_FAILURE_PROB": (ZERO, "injected failures"),
    "SGLANG_TEST_DISAGG_FAILURE_PROB": (ZERO, "injected failures"),
    "SGLANG_DEFAULT_THINKING": (OFF, "a default for thinking; requests set it in chat_template_kwargs"),
    "SGLANG_MAX_THINK_TOKENS": (NEGATIVE, "a limit on reasoning tokens"),
    "SGLANG_MAX_NEW_TOKENS_LIMIT": (f"{NEGATIVE}|0", "a limit on new tokens for all requests"),
    "SGLANG_REQ_RUNNING_TIMEOUT": (f"{NEGATIVE}|{ZERO}", "a deadline for decoding alone; use --request-timeout"),
    "SGLANG_TOOL_STRICT_LEVEL": ("0|1", "making every tool strict; requests set `strict` on a tool"),
    "SGLANG_FORWARD_UNKNOWN_TOOLS": (OFF, "calls of tools that the request did not offer"),
    "SGLANG_RETURN_ORIGINAL_LOGPROB": (ON, "logprobs after temperature"),
    "SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES": (OFF, "request fields in headers"),
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE": (OFF, "other numerics"),
    "VLLM_BATCH_INVARIANT": (OFF, "other numerics"),
    "SGLANG_MAMBA_SSM_DTYPE": ("float32", "recurrent state in another type than float32"),
    "SGLANG_SIMULATE_UNIFORM_EXPERTS": (OFF, "simulated routing to experts"),
    "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS": (OFF, "simulated routing to experts"),
    "SGLANG_EXTERNAL_MODEL_PACKAGE": ("", "other implementations of a model"),
}
