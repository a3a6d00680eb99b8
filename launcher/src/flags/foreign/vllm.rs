//! The flags of `vllm serve`, as of 0.36, with some that older releases had. Those that llama.cpp shares are here too.

use super::{
    row::{Action::*, *},
    values,
};

pub const ROWS: &[Row] = &[
    ("--model", Same("--model-id")),
    ("--tokenizer", Same("--tokenizer-id")),
    ("--download-dir", Same("--huggingface-hub-cache")),
    ("--host", Converted("--hostname", values::host)),
    ("--api-key", Converted("--api-key", values::key)),
    ("--allowed-origins", Converted("--cors-allow-origin", values::json_list)),
    ("--dtype", Converted("--dtype", values::dtype)),
    ("--quantization -q", Converted("--quantize", values::quantization)),
    ("--tensor-parallel-size -tp", Same("--num-shard")),
    ("--data-parallel-size -dp", Same("--num-replicas")),
    ("--gpu-memory-utilization --device-memory-utilization", Same("--cuda-memory-fraction")),
    ("--max-model-len", Converted("--max-total-tokens", values::count)),
    ("--max-num-seqs", Converted("--max-batch-size", values::count)),
    ("--max-num-batched-tokens", Converted("--max-batch-prefill-tokens", values::count)),
    ("--max-num-queued-reqs", Same("--max-concurrent-requests")),
    ("--max-logprobs", Same("--max-top-n-tokens")),
    ("--enable-prefix-caching", Sets("--prefix-caching=true")),
    ("--no-enable-prefix-caching", Sets("--prefix-caching=false")),
    ("--enforce-eager", Sets("--cuda-graphs=0")),
    ("--cudagraph-capture-sizes", Converted("--cuda-graphs", values::list)),
    ("--spec-model --speculative-model", Same("--draft-model")),
    ("--spec-tokens --num-speculative-tokens", Same("--speculate")),
    ("--language-model-only", Sets("--max-images=0")),
    ("--otlp-traces-endpoint", Same("--otlp-endpoint")),
    ("--shutdown-timeout", Same("--graceful-termination-timeout")),
    // These leave the answers as they are.
    ("--enable-auto-tool-choice --tool-call-parser --reasoning-parser --enable-reasoning", Ignored(FORMATS)),
    ("--enable-lora", Ignored("--lora-adapters or --lora-directory turns adapters on")),
    (
        "--max-cpu-loras --max-expert-lora-rank --max-lora-cls-labels --lora-split-k-reduction --lora-dtype \
         --fully-sharded-loras --specialize-active-lora",
        Ignored("--max-loras and --max-lora-rank size the memory for adapters"),
    ),
    (
        "--enable-chunked-prefill --long-prefill-* --max-num-scheduled-tokens --max-num-active-seqs --async-scheduling* \
         --scheduler-reserve-full-isl --watermark --prefill-schedule-interval --enable-prefill-hold --prefill-hold-* \
         --cache-aware-* --disable-chunked-mm-input --stream-interval --num-scheduler-steps --performance-mode",
        Ignored("prompts are always computed in chunks, of up to --max-batch-prefill-tokens, beside the decodes"),
    ),
    (
        "--block-size --swap-space --prefix-caching-hash-algo --prefix-cache-* --prefix-match-unit --swa-bounded-replay \
         --enable-extensible-kv-cache --disable-hybrid-kv-cache-manager --kv-sharing-fast-prefill --mamba-* \
         --enable-mamba-* --replayssm-* --use-replayssm",
        Ignored(CACHE),
    ),
    (
        "--compilation-config -cc --optimization-level -O* --max-cudagraph-capture-size --attention-backend \
         --attention-config -ac --kernel-config --ir-op-priority --enable-flashinfer-autotune --monokernel --moe-backend \
         --linear-backend --sparse-indexer-topk-backend --gdn-* --kda-* --use-fp64-gumbel --enable-cumem-allocator \
         --guided-decoding-backend --max-seq-len-to-capture",
        Ignored("text-gen times its kernels as it starts. --attention and --cuda-graphs override its choices"),
    ),
    (
        "--distributed-executor-backend --distributed-timeout-seconds --cpu-distributed-timeout-seconds --all2all-* \
         --disable-custom-all-reduce --enable-expert-parallel -ep --enable-ep-weight-filter --enable-eplb --eplb-config \
         --expert-placement-strategy --enable-dbo --dbo-* --enable-hc-sp --enable-batch-sharded-sampling \
         --enable-shm-tensor-arena --dp-* --disable-nccl-* --ray-workers-use-nsight --dcp-* --cp-* --pp-*",
        Ignored(PLACEMENT),
    ),
    ("--numa-bind*", Ignored(CORES)),
    ("--api-server-count --renderer-num-workers", Ignored("one router serves all. --validation-workers tokenize")),
    (
        "--safetensors-* --use-tqdm-on-load --release-weight-page-cache --pt-load-map-location --ignore-patterns \
         --shuffle-safetensors-files --max-parallel-loading-workers --model-loader-extra-config",
        Ignored(LOADING),
    ),
    (
        "--log-* --logging-config --uvicorn-log-level --disable-uvicorn-access-log --disable-access-log-for-endpoints \
         --disable-log-* --enable-log* --max-log-len --aggregate-engine-logging --jit-monitor-* \
         --fail-on-environ-validation",
        Ignored(LOG),
    ),
    (
        "--show-hidden-metrics-for-version --kv-cache-metrics* --custom-histogram-buckets --cudagraph-metrics \
         --enable-mfu-metrics --enable-per-request-metrics --per-request-spec-decode-metrics \
         --enable-server-load-tracking",
        Ignored(METRICS),
    ),
    (
        "--collect-detailed-traces --enable-layerwise-nvtx-tracing --profiler-config",
        Ignored("with --otlp-endpoint, every shard sends spans"),
    ),
    (
        "--enable-prompt-tokens-details --enable-request-id-headers --enable-offline-docs --enable-prompt-token-ids \
         --enable-fault-tolerance --sse-keep-alive-interval",
        Ignored("text-gen always does this"),
    ),
    ("--fault-tolerance-config --watchdog-config", Ignored("--max-restarts and --step-timeout decide on restarts")),
    (
        "--mm-processor-cache-* --mm-shm-* --mm-hasher-algorithm --mm-encoder-tp-mode --mm-encoder-attn-backend \
         --mm-tensor-ipc --mm-ipc-* --mm-processor-device --skip-mm-profiling --encoder-cache-size",
        Ignored("--image-cache-size sets the memory for images"),
    ),
    ("--allow-credentials --allowed-methods --allowed-headers", Ignored(CORS)),
    // These are accepted with vLLM's own default.
    ("--pipeline-parallel-size -pp --nnodes", Only("1", PLACEMENT)),
    ("--decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp", Only("1", PLACEMENT)),
    ("--runner --task", Only("auto generate", ONLY_GENERATES)),
    ("--convert", Only("auto none", ONLY_GENERATES)),
    ("--cpu-offload-gb", Only("0", OFFLOAD)),
    ("--generation-config", Only("auto", SAMPLING)),
    ("--logprobs-mode", Only("raw_logprobs", "those are what /v1 gives. /generate gives the processed ones")),
    ("--scheduling-policy", Only("fcfs", "requests are served oldest first")),
    ("--response-role", Only("assistant", "every answer is the assistant's")),
    ("--chat-template-content-format", Only("auto", "messages take the form that the template reads")),
    ("--load-format", Only("auto safetensors pt gguf", "the format is told from the model's files")),
    ("--tokenizer-mode --config-format", Only("auto hf", "only files in the formats of transformers or GGUF are read")),
    ("--model-impl", Only("auto", "a family runs natively if it can, and otherwise through transformers")),
    // These would change the answers, or who may get them.
    ("--config", Refused("pass each setting as a flag or as a variable")),
    ("--seed --override-generation-config --logits-processors --masked-token-ids", Refused(SAMPLING)),
    ("--watermark-config", Refused("send `watermark` to /generate, and see --watermark-gamma")),
    ("--chat-template --trust-request-chat-template", Refused(TEMPLATE)),
    ("--default-chat-template-kwargs", Refused(TEMPLATE_VARIABLES)),
    ("--tool-parser-plugin --reasoning-parser-plugin --reasoning-config", Refused(FORMATS)),
    ("--no-enable-auto-tool-choice", Refused("send `tool_choice` as none, or no tools")),
    ("--exclude-tools-when-tool-choice-none", Refused("text-gen always does this. Leave it out")),
    ("--tool-strict-level --structured-outputs-config", Refused("send `strict` with a tool, or a `response_format`")),
    ("--reasoning-effort-map --anthropic-* --cohere-*", Refused("send `reasoning_effort` with each request")),
    ("--enable-force-include-usage", Refused("send `stream_options` with `include_usage`")),
    ("--tool-server", Refused(NO_TOOLS)),
    ("--hf-token", Refused("set HF_TOKEN, which other users of the machine cannot read")),
    ("--no-trust-remote-code", Refused("a model's code runs only with --trust-remote-code. Leave it out")),
    ("--code-revision --tokenizer-revision", Refused("--revision holds for all files. --tokenizer-id takes a folder")),
    (
        "--hf-overrides --hf-config-path --model-class-overrides --disable-sliding-window --rope-theta --engram-config",
        Refused(CONFIG),
    ),
    (
        "--quantization-config --allow-deprecated-quantization --kv-cache-dtype-skip-layers --calculate-kv-scales",
        Refused("a checkpoint's own settings are used. --quantize and --kv-cache-dtype hold for all layers"),
    ),
    (
        "--kv-cache-memory-bytes --num-gpu-blocks-override",
        Refused("--max-batch-total-tokens sizes the cache in tokens"),
    ),
    ("--max-num-queued-tokens", Refused("--max-concurrent-requests bounds the queue")),
    ("--speculative-config -sc --spec-method", Refused(SPECULATION)),
    ("--offload-* --cpu-offload-params --kv-offloading-*", Refused(OFFLOAD)),
    (
        "--data-parallel-* -dpa -dpb -dpe -dph -dpl -dpm -dpn -dpp -dpr --node-rank --headless* --device-ids \
         --enable-elastic-ep --elastic-ep-*",
        Refused(PLACEMENT),
    ),
    (
        "--kv-transfer-config --kv-events-config --ec-* --max-num-inflight-kv-loads --max-async-kv-loads-per-step \
         --enable-scale-out --mm-encoder-only",
        Refused("each replica computes its own prompts. The router sends a request to the one that has its prefix"),
    ),
    ("--limit-mm-per-prompt", Refused("--max-images sets how many images a request may have")),
    ("--allowed-local-media-path", Refused(LOCAL_MEDIA)),
    (
        "--allowed-media-domains",
        Refused(
            "images come from any public address, and from --allowed-image-hosts. --image-fetch-timeout 0 fetches none",
        ),
    ),
    (
        "--mm-* --media-io-kwargs --video-* --interleave-mm-strings --enable-mm-embeds --trust-request-mm-kwargs",
        Refused(MEDIA),
    ),
    (
        "--lora-target-modules --enable-lora-embedding-modules --enable-tower-connector-lora --default-mm-loras \
         --enable-mixed-moe-lora-format --enable-moe-shared-loras",
        Refused("an adapter in --lora-adapters is applied as peft saved it, or refused with the reason"),
    ),
    (
        "--ssl-* --enable-ssl-refresh --root-path --uds --grpc* --middleware --h11-* --disable-fastapi-docs",
        Refused(PROXY),
    ),
    ("--pooler-config --enable-flash-late-interaction --diffusion-config -dc", Refused(ONLY_GENERATES)),
    ("--enable-sleep-mode --sleep-* --enable-nccl-comm-suspend --checkpoint-prepare-on-startup", Refused(NO_SLEEP)),
    (
        "--skip-tokenizer-init --tokens-only --return-tokens-as-token-ids --enable-prompt-embeds --max-tokenize-tokens \
         --enable-tokenizer-info-endpoint",
        Refused("/v1/completions takes token ids, and /generate and /tokenize return them"),
    ),
    (
        "--worker-* --scheduler-cls --io-processor-plugin --endpoint-plugin-* --additional-config --aux-output-config \
         --model-share-config --weight-transfer-config --enable-return-routed-experts --return-sampling-mask \
         --enable-trace-replay --fingerprint-*",
        Refused("text-gen has no plug-ins or hooks for training. Leave it out"),
    ),
];
