//! The flags of `llama-server`, as of 2026, with some that older releases had.

use super::{
    row::{Action::*, *},
    values,
};

pub const ROWS: &[Row] = &[
    ("-m --hf-repo -hf -hfr", Same("--model-id")),
    ("--alias -a", Same("--served-model-name")),
    // Its slots share this many tokens, as our requests do.
    ("--ctx-size -c", Converted("--max-batch-total-tokens", values::count)),
    ("--kv-unified-per-slot", Same("--max-total-tokens")),
    ("--parallel -np", Converted("--max-batch-size", values::count)),
    ("--n-gpu-layers --gpu-layers -ngl", Converted("--device", values::gpu_layers)),
    ("--rope-scale", Same("--rope-factor")),
    ("--cache-prompt", Sets("--prefix-caching=true")),
    ("--no-cache-prompt", Sets("--prefix-caching=false")),
    ("--spec-draft-model --model-draft -md --spec-draft-hf --hf-repo-draft -hfd -hfrd", Same("--draft-model")),
    ("--spec-draft-n-max --draft-max --draft-n --draft", Same("--speculate")),
    ("--no-mmproj --no-mmproj-auto", Sets("--max-images=0")),
    ("--image-max-tokens", Same("--max-image-tokens")),
    ("--cors-origins", Same("--cors-allow-origin")),
    ("--timeout -to", Same("--client-timeout")),
    ("--log-jsonl", Sets("--json-output")),
    // These leave the answers as they are.
    ("--jinja", Ignored("the model's chat template is always used")),
    (
        "--cont-batching -cb --warmup --check-tensors --no-context-shift --prefill-assistant --mmproj-auto --spec-default",
        Ignored("text-gen always does this"),
    ),
    ("--threads* -t -tb -td -tbd --cpu-mask* --cpu-range* --cpu-strict* -C* --prio* --poll* --numa", Ignored(CORES)),
    (
        "--batch-size -b --ubatch-size -ub -nocb",
        Ignored("--max-batch-prefill-tokens and --max-batch-size bound a step"),
    ),
    ("--flash-attn -fa", Ignored("text-gen chooses its attention kernel. On a GPU, --attention overrides that")),
    (
        "--kv-unified -kvu -no-kvu --swa-full --swa-checkpoints --ctx-checkpoints -ctxcp --checkpoint-min-step -cms \
         --cache-ram -cram --cache-reuse --cache-idle-slots --defrag-thold -dt --slot-prompt-similarity -sps --fit* -fit \
         -fitt -fitc",
        Ignored(CACHE),
    ),
    (
        "--mmap --mlock --load-mode -lm --lazy-mode -lzm --repack -nr --no-host --op-offload --kv-offload -kvo \
         --mmproj-offload --mtmd-batch-max-tokens",
        Ignored(LOADING),
    ),
    (
        "--spec-draft-* --spec-ngram-* --draft-min --draft-n-min --draft-p-* --lookup-cache-* -lcs -lcd -ngld -ctkd -ctvd \
         --gpu-layers-draft --n-gpu-layers-draft --cache-type-k-draft --cache-type-v-draft",
        Ignored(DRAFTS),
    ),
    ("--metrics --slots --perf", Ignored(METRICS)),
    ("--verbose -v --verbosity -lv", Ignored(LOG)),
    ("--ui --webui --ui-config* --webui-config* --tags", Ignored("the page for trying the model is /playground")),
    ("--cors-methods --cors-headers --cors-credentials", Ignored(CORS)),
    ("--sse-ping-interval", Ignored("a silent stream is always kept alive")),
    // These are accepted with llama.cpp's own default.
    ("--cache-type-k --cache-type-v -ctk -ctv", Only("f16", "--kv-cache-dtype int8 gives 8 bits to keys and values")),
    ("--reasoning-format", Only("auto deepseek", "thinking is in `reasoning_content`. /v1/completions leaves it raw")),
    ("--reasoning -rea", Only("auto", "send `enable_thinking` with each request")),
    ("--reasoning-budget", Only("-1", "send `thinking_token_budget` with each request")),
    ("--reasoning-effort", Only("default", "send `reasoning_effort` with each request")),
    // vLLM's `-n` is a number of machines.
    ("--n-predict --predict -n", Only("-1", "send `max_tokens` with each request, or set --max-total-tokens")),
    // These would change the answers, or who may get them.
    (
        "--temp --temperature --top-k --top-p --min-p --typical --typical-p --repeat-penalty --presence-penalty \
         --frequency-penalty -s --ignore-eos --logit-bias -l --reverse-prompt -r --special -sp",
        Refused(SAMPLING),
    ),
    (
        "--sampler* --sampling-seq --top-nsigma --top-n-sigma --xtc-* --repeat-last-n --dry-* --adaptive-* --dynatemp-* \
         --mirostat* --backend-sampling -bs",
        Refused("text-gen lacks this sampler. Requests may set `min_p`, `top_p`, `top_k`, `typical_p` and penalties"),
    ),
    ("--grammar* --json-schema* -j -jf", Refused("send a JSON schema or a regex as `response_format`")),
    ("--chat-template-file --no-jinja", Refused(TEMPLATE)),
    ("--chat-template-kwargs --reasoning-preserve --no-reasoning-preserve", Refused(TEMPLATE_VARIABLES)),
    ("--skip-chat-parsing --reasoning-budget-message", Refused(FORMATS)),
    ("--no-prefill-assistant", Refused("send `add_generation_prompt` with each request")),
    ("--context-shift --keep", Refused("a request that is too long is refused. Send `truncate_prompt_tokens`")),
    ("--hf-file -hff", Refused("name the file or its type in --model-id, as in owner/name:Q4_K_M")),
    (
        "--model-url -mu --docker-repo -dr --cache-list -cl --fim-* --gpt-oss-* --vision-gemma-*",
        Refused("--model-id takes a Hub id or a file on this machine"),
    ),
    ("--models-* --no-models-autoload", Refused("a launcher serves one model, and its --lora-adapters")),
    ("-hft", Refused("set HF_TOKEN, which other users of the machine cannot read")),
    ("--offline", Refused("set HF_HUB_OFFLINE=1")),
    ("--api-key-file", Refused("put the key in the variable API_KEY")),
    ("--override-kv --rope-freq-* --yarn-*", Refused(CONFIG)),
    ("--lora --lora-scaled --lora-init-without-apply", Refused("--lora-adapters takes adapters as peft saves them")),
    ("--control-vector*", Refused("text-gen has no control vectors. --lora-adapters takes LoRA adapters")),
    ("--mmproj --mmproj-url --mmproj-device -mm -mmu -mmdev", Refused("for images, serve the model's safetensors")),
    ("--image-min-tokens", Refused(MEDIA)),
    ("--media-path", Refused(LOCAL_MEDIA)),
    ("--spec-type --spec-synth-*", Refused(SPECULATION)),
    (
        "--cpu-moe* -cmoe* --n-cpu-* -ncmoe* -ncffn --moe-cache-mib --override-tensor* -ot -otd --no-kv-offload -nkvo",
        Refused(OFFLOAD),
    ),
    (
        "--split-mode -sm --tensor-split -ts --main-gpu -mg -dev -devd --device-draft --rpc --list-devices",
        Refused(PLACEMENT),
    ),
    ("--api-prefix --path --reuse-port --connect*", Refused(PROXY)),
    ("--embedding --embeddings --embd-* --rerank --reranking --pooling", Refused(ONLY_GENERATES)),
    (
        "--spm-infill",
        Refused("there is no /infill. Write the model's own tokens for it in a prompt to /v1/completions"),
    ),
    ("--tools* --mcp-* --agent -ag -no-ag --ui-mcp-proxy --webui-mcp-proxy", Refused(NO_TOOLS)),
    ("--props --slot-save-path", Refused("settings and the cache last for one run. /info shows the settings")),
];
