//! What can become of another server's flag, and the reasons that both servers' tables give.

/// Names, separated by spaces. One that ends in `*` stands for all that begin so.
pub type Row = (&'static str, Action);

/// Our value, or none for our default. An error goes on from the flag's name.
pub type Conversion = Result<Option<String>, &'static str>;

#[derive(Clone, Copy)]
pub enum Action {
    /// Our flag, which takes the same value.
    Same(&'static str),
    /// Our flag, which spells the value in another way.
    Converted(&'static str, fn(&[&str]) -> Conversion),
    /// For a switch: our flag, with its value.
    Sets(&'static str),
    /// Why it changes nothing here.
    Ignored(&'static str),
    /// The values that ask for what text-gen does anyway, and why any other is refused.
    Only(&'static str, &'static str),
    /// What to do instead.
    Refused(&'static str),
}

pub const SAMPLING: &str =
    "send sampling settings with each request, or put defaults in the model's generation_config.json";
pub const TEMPLATE: &str =
    "put the template in a JSON file as `chat_template`, and pass that to --tokenizer-config-path";
pub const TEMPLATE_VARIABLES: &str = "send `chat_template_kwargs` with each request";
pub const FORMATS: &str = "calls and thinking are always read, in the format that the model's chat template shows";
pub const CONFIG: &str = "edit config.json in a copy of the model. For a longer context there is --rope-factor";
pub const PROXY: &str = "text-gen speaks plain HTTP at the root of one TCP port. Put a reverse proxy in front";
pub const CORS: &str = "the origins in --cors-allow-origin may send any header, and cookies are not used";
pub const LOG: &str = "LOG_LEVEL and --json-output decide what is logged to standard output. Prompts never are";
pub const METRICS: &str = "metrics are always at /metrics, under names that begin with tgi_";
pub const ONLY_GENERATES: &str = "text-gen only generates text. Serve embeddings and rankings from another server";
pub const NO_TOOLS: &str = "text-gen runs no tools. Let the client run them";
pub const OFFLOAD: &str = "the whole model and its cache are on one kind of device. To make them fit, use --quantize, \
                           --kv-cache-dtype int8 or --num-shard";
pub const CORES: &str = "text-gen uses the cores that it is given, and places shards on NUMA nodes itself. Limit it \
                         with taskset or a CPU quota";
pub const CACHE: &str = "text-gen lays out the KV cache itself. --max-batch-total-tokens sets its size";
pub const LOADING: &str = "text-gen chooses how to read the weights";
pub const DRAFTS: &str = "text-gen sizes its drafts by what they gain, up to --speculate";
pub const SPECULATION: &str = "n-gram drafts and a model's MTP head are used by default. --draft-model adds a small \
                               model, and --speculate sets the most draft tokens, or 0 for none";
pub const MEDIA: &str = "images are prepared as the model's own processor does it, within --max-image-tokens. There is \
                         no audio or video";
pub const LOCAL_MEDIA: &str = "requests cannot read the server's files. Send an image as a data: URL";
pub const PLACEMENT: &str = "--num-shard splits every layer over the GPUs in CUDA_VISIBLE_DEVICES, and --num-replicas \
                             makes copies. --ray-address spreads the copies over machines";
pub const NO_SLEEP: &str = "the model stays loaded. Stop the server to free its memory";
