//! The command line. Flags and their variables have TGI's names.

use std::{env, ffi::OsString, path::PathBuf, time::Duration};

use clap::{
    Args, CommandFactory, FromArgMatches, Parser,
    builder::{BoolishValueParser, NonEmptyStringValueParser, RangedI64ValueParser},
    error::ErrorKind,
};
use text_gen_control::Limits;

use crate::os;

/// The flags, checked against each other and with their defaults worked out.
#[derive(Debug)]
pub struct Config {
    pub model: ModelFlags,
    pub shards: Shards,
    pub hostname: String,
    pub port: u16,
    pub grace_period: Duration,
    pub limits: Limits,
    pub check_only: bool,
    pub json_output: bool,
    pub startup_timeout: Duration,
}

#[derive(Debug)]
pub struct Shards {
    pub count: u32,
    pub device: String,
    pub dtype: Option<String>,
    pub uds_path: Option<PathBuf>,
    pub trust_remote_code: bool,
    pub gpu: GpuFlags,
}

/// Serves a large language model over HTTP.
#[derive(Debug, Parser)]
#[command(name = "text-gen-launcher", version, next_line_help = true, max_term_width = 120, after_help = EPILOGUE)]
struct Flags {
    #[command(flatten, next_help_heading = "Model")]
    model: ModelFlags,
    #[command(flatten, next_help_heading = "Shards")]
    shards: ShardFlags,
    #[command(flatten, next_help_heading = "GPUs")]
    gpu: GpuFlags,
    #[command(flatten, next_help_heading = "Server")]
    server: ServerFlags,
    #[command(flatten, next_help_heading = "Limits on a request")]
    request: RequestFlags,
    #[command(flatten, next_help_heading = "Batching")]
    batching: BatchingFlags,
}

const EPILOGUE: &str = "\
Each flag can also be set by a variable: --max-total-tokens by MAX_TOTAL_TOKENS, and so on. The flag wins.
LOG_LEVEL is error, warn, info (the default), debug, or a tracing filter.

Example:
  text-gen-launcher --model-id HuggingFaceTB/SmolLM2-135M-Instruct --num-shard 2";

#[derive(Debug, Args)]
pub struct ModelFlags {
    /// A model on the Hugging Face Hub, or a folder
    #[arg(long, env, value_name = "MODEL", value_parser = NonEmptyStringValueParser::new())]
    pub model_id: String,
    /// A branch, tag or commit of a Hub model [default: main]
    #[arg(long, env)]
    pub revision: Option<String>,
    /// A Hub id, folder or tokenizer.json to take the tokenizer from [default: the model]
    #[arg(long, env, value_name = "TOKENIZER")]
    pub tokenizer_id: Option<String>,
    /// A file that replaces tokenizer_config.json, and so the chat template
    #[arg(long, env, value_name = "FILE")]
    pub tokenizer_config_path: Option<PathBuf>,
    /// Where downloads are kept [default: the Hub's usual cache]
    #[arg(long, env, value_name = "FOLDER")]
    pub huggingface_hub_cache: Option<PathBuf>,
    /// Run the Python code that comes with the model. Read it first, and pin it with --revision
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub trust_remote_code: bool,
}

#[derive(Debug, Args)]
struct ShardFlags {
    /// Where the model runs
    #[arg(long, env, default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
    /// The type of the weights in memory [default: chosen for the checkpoint and the device]
    #[arg(long, env, value_parser = ["float32", "float16", "bfloat16"])]
    dtype: Option<String>,
    /// How many processes the model is split over [default: one for each visible GPU, else 1]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    num_shard: Option<u32>,
    /// true demands two or more shards; false makes the default 1
    #[arg(long, env, value_name = "BOOL", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    sharded: Option<bool>,
    /// Keep the shards' sockets in a new private folder PATH-XXXXXX [default: in the temporary folder]
    #[arg(long, env, value_name = "PATH")]
    shard_uds_path: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct GpuFlags {
    /// The attention kernel. Its variable is TEXT_GEN_ATTENTION, since TGI's ATTENTION means something else
    #[arg(long, env = "TEXT_GEN_ATTENTION", value_name = "KERNEL", default_value = "auto")]
    #[arg(value_parser = ["auto", "flash", "triton", "sdpa"])]
    attention: String,
    /// The share of each GPU's memory to use
    #[arg(long, env, value_name = "SHARE", default_value_t = 1.0, value_parser = share)]
    cuda_memory_fraction: f32,
    /// The batch sizes to capture as CUDA graphs; 0 captures none
    #[arg(long, env, value_name = "N,...", default_value = "1,2,4,8,16,32", value_delimiter = ',')]
    cuda_graphs: Vec<u32>,
}

impl GpuFlags {
    /// As `text_gen.children` takes them.
    pub fn arguments(&self) -> [String; 3] {
        let sizes: Vec<_> = self.cuda_graphs.iter().map(u32::to_string).collect();
        [
            format!("--attention={}", self.attention),
            format!("--cuda-memory-fraction={}", self.cuda_memory_fraction),
            format!("--cuda-graphs={}", sizes.join(",")),
        ]
    }
}

fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("it must be above 0 and at most 1")
}

#[derive(Debug, Args)]
struct ServerFlags {
    /// The IP address to listen on; 0.0.0.0 admits other machines
    #[arg(long, env, value_name = "ADDRESS", default_value = "127.0.0.1")]
    hostname: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, short, env, default_value_t = 3000)]
    port: u16,
    /// How long open requests may go on after SIGTERM or Ctrl-C
    #[arg(long, short, env, value_name = "SECONDS", default_value_t = 90)]
    graceful_termination_timeout: u32,
    /// How long the shards may go without any progress while they start
    #[arg(long, env, value_name = "SECONDS", default_value_t = 600, value_parser = positive())]
    startup_timeout: u32,
    /// Only check that the model can be served with these flags, and print the plan or the faults. Has no variable
    #[arg(long)]
    check: bool,
    /// Write the log, and the result of --check, as JSON
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    json_output: bool,
}

#[derive(Debug, Args)]
struct RequestFlags {
    /// Tokens in a prompt [default: one less than the total]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_input_tokens: Option<u32>,
    /// The older name of --max-input-tokens
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_input_length: Option<u32>,
    /// Tokens in a prompt and its output together [default: the model's context, or what fits in memory]
    #[arg(long, env, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    max_total_tokens: Option<u32>,
    /// Stop strings [default: 4, and 32 under /v1]
    #[arg(long, env, value_name = "N")]
    max_stop_sequences: Option<u32>,
    /// Likeliest tokens reported for each position [default: 5, and 20 under /v1]
    #[arg(long, env, value_name = "N")]
    max_top_n_tokens: Option<u32>,
    /// Sequences for one prompt [default: 2 for best_of, and 16 for n under /v1]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_best_of: Option<u32>,
    /// Prompts in one request
    #[arg(long, env, value_name = "N", default_value_t = 64, value_parser = positive())]
    max_client_batch_size: u32,
    /// The size of a request's body [default: 2000000, or more if a full context needs it]
    #[arg(long, env, value_name = "BYTES", value_parser = clap::value_parser!(u64).range(1..))]
    payload_limit: Option<u64>,
    /// Threads that tokenize prompts
    #[arg(long, env, value_name = "N", default_value_t = 2, value_parser = positive())]
    validation_workers: u32,
    /// Refuse requests that constrain their output
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    disable_grammar_support: bool,
    /// The share of the vocabulary that a watermark favours
    #[arg(long, env, value_name = "SHARE", default_value_t = 0.5, value_parser = share)]
    watermark_gamma: f32,
    /// What a watermark adds to the logits of the favoured tokens
    #[arg(long, env, value_name = "BONUS", default_value_t = 2.0)]
    watermark_delta: f32,
}

#[derive(Debug, Args)]
struct BatchingFlags {
    /// Requests queued or running; one more is answered with 429
    #[arg(long, env, value_name = "N", default_value_t = 128, value_parser = positive())]
    max_concurrent_requests: u32,
    /// Requests in one step [default: no limit of its own]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_batch_size: Option<u32>,
    /// Prompt tokens in one step; longer prompts take several steps [default: chosen for the device]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_batch_prefill_tokens: Option<u32>,
    /// The size of the KV cache in tokens [default: chosen from the available memory]
    #[arg(long, env, value_name = "N", value_parser = positive())]
    max_batch_total_tokens: Option<u32>,
    /// Reuse the work done on prompts that begin alike
    #[arg(long, env, value_name = "BOOL", default_value = "true", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    prefix_caching: bool,
}

fn positive() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..)
}

impl Config {
    pub fn parse(args: Vec<OsString>) -> Result<Self, clap::Error> {
        let mut command = Flags::command().mut_args(|arg| {
            // Compose files and charts leave a variable empty to mean that it is not set.
            let empty = arg.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
            if empty { arg.env(None) } else { arg.hide_env(true) }
        });
        let flags = Flags::from_arg_matches(&command.try_get_matches_from_mut(args)?)?;
        flags.resolve().map_err(|message| command.error(ErrorKind::ArgumentConflict, message))
    }
}

impl Flags {
    fn resolve(self) -> Result<Config, String> {
        let Self { model, shards, gpu, server, request, batching } = self;
        let count = shards.count(|| {
            let list = env::var("CUDA_VISIBLE_DEVICES").or_else(|_| env::var("NVIDIA_VISIBLE_DEVICES"));
            list.map_or(0, |list| count_listed_gpus(&list))
        })?;
        let ShardFlags { device, dtype, shard_uds_path: uds_path, .. } = shards;
        Ok(Config {
            shards: Shards { count, device, dtype, uds_path, trust_remote_code: model.trust_remote_code, gpu },
            model,
            hostname: server.hostname,
            port: server.port,
            grace_period: Duration::from_secs(server.graceful_termination_timeout.into()),
            limits: limits(&request, &batching)?,
            check_only: server.check,
            json_output: server.json_output,
            startup_timeout: Duration::from_secs(server.startup_timeout.into()),
        })
    }
}

impl ShardFlags {
    fn count(&self, visible_gpus: impl FnOnce() -> u32) -> Result<u32, String> {
        let count = match self.num_shard {
            Some(count) => count,
            None if self.sharded == Some(false) || self.device == "cpu" => 1,
            None => visible_gpus().max(1),
        };
        if self.sharded == Some(true) && count < 2 {
            return Err(
                "--sharded true needs two or more shards, but there is one. Set --num-shard to 2 or more".into()
            );
        }
        Ok(count)
    }
}

fn count_listed_gpus(list: &str) -> u32 {
    match list.trim() {
        "all" | "void" => os::count_gpus(),
        // CUDA reads the list up to the first entry that is not a device, which is how -1 hides them all.
        list => list.split(',').map(str::trim).take_while(|entry| !matches!(*entry, "" | "-1" | "none")).count() as u32,
    }
}

fn limits(request: &RequestFlags, batching: &BatchingFlags) -> Result<Limits, String> {
    let (input_flag, input) = match (request.max_input_tokens, request.max_input_length) {
        (Some(_), Some(_)) => {
            return Err("--max-input-length is the older name of --max-input-tokens. Set only one of them".into());
        }
        (None, Some(length)) => ("--max-input-length", Some(length)),
        (tokens, None) => ("--max-input-tokens", tokens),
    };
    let (total, cache) = (request.max_total_tokens, batching.max_batch_total_tokens);
    for (flag, room) in [("--max-total-tokens", total), ("--max-batch-total-tokens", cache)] {
        if let Some((input, room)) = input.zip(room).filter(|(input, room)| input >= room) {
            return Err(format!("{input_flag} ({input}) must be less than {flag} ({room}), to leave room for output"));
        }
    }
    if let Some((total, cache)) = total.zip(cache).filter(|(total, cache)| total > cache) {
        return Err(format!(
            "--max-total-tokens ({total}) must not exceed --max-batch-total-tokens ({cache}), so that a request fits \
             in the cache"
        ));
    }
    Ok(Limits {
        max_concurrent_requests: batching.max_concurrent_requests,
        max_input_tokens: input,
        max_total_tokens: total,
        max_batch_prefill_tokens: batching.max_batch_prefill_tokens,
        max_batch_total_tokens: cache,
        max_batch_size: batching.max_batch_size,
        max_stop_sequences: request.max_stop_sequences,
        max_top_n_tokens: request.max_top_n_tokens,
        max_best_of: request.max_best_of,
        max_client_batch_size: request.max_client_batch_size,
        payload_limit: request.payload_limit,
        validation_workers: request.validation_workers,
        prefix_caching: batching.prefix_caching,
        grammar_support: !request.disable_grammar_support,
        watermark_gamma: request.watermark_gamma,
        watermark_delta: request.watermark_delta,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Flags {
        Flags::parse_from(format!("launcher --model-id m {line}").split_whitespace())
    }

    #[test]
    fn the_shard_count_follows_the_flags_and_then_the_gpus() {
        for (line, gpus, count) in [
            ("", 0, Some(1)),
            ("", 4, Some(4)),
            ("--device cpu", 4, Some(1)),
            ("--num-shard 2", 4, Some(2)),
            ("--sharded false", 4, Some(1)),
            ("--sharded false --num-shard 3", 4, Some(3)),
            ("--sharded true", 4, Some(4)),
            ("--sharded true", 1, None),
            ("--sharded true --num-shard 1", 4, None),
        ] {
            assert_eq!(flags(line).shards.count(|| gpus).ok(), count, "{line} with {gpus} GPUs");
        }
    }

    #[test]
    fn a_list_of_gpus_is_read_as_cuda_reads_it() {
        for (list, count) in [("", 0), ("-1", 0), ("none", 0), ("3", 1), ("0, 1,", 2), ("GPU-a,GPU-b,-1,2", 2)] {
            assert_eq!(count_listed_gpus(list), count, "{list}");
        }
    }

    #[test]
    fn limits_may_touch_but_not_cross() {
        let resolve = |line| flags(line).resolve().map(|config| config.limits.max_input_tokens);
        assert_eq!(resolve("--max-input-length 63 --max-total-tokens 64 --max-batch-total-tokens 64"), Ok(Some(63)));
        for line in [
            "--max-input-tokens 64 --max-total-tokens 64",
            "--max-input-length 64 --max-batch-total-tokens 64",
            "--max-total-tokens 65 --max-batch-total-tokens 64",
            "--max-input-tokens 8 --max-input-length 8",
        ] {
            let message = resolve(line).unwrap_err();
            assert!(line.split(' ').step_by(2).all(|flag| message.contains(flag)), "{message}");
        }
    }
}
