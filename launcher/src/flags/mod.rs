//! The command line. Flags and their variables have TGI's names, and each module holds the flags of one job.

mod adapters;
mod foreign;
mod limits;
mod model;
mod options;
mod ray;
mod recovery;
mod server;
mod shards;
mod unused;
mod variables;

use std::{ffi::OsString, net::SocketAddr, os::fd::RawFd};

use clap::{CommandFactory, FromArgMatches, Parser, error::ErrorKind};
pub use shards::Shards;
use text_gen_control::{Http, Limits, Otlp};

use self::{
    adapters::AdapterFlags,
    limits::LimitFlags,
    model::ModelFlags,
    ray::RayFlags,
    recovery::RecoveryFlags,
    server::{ReportFlags, ServerFlags},
    shards::GpuFlags,
};

/// The flags, checked against each other and with their defaults worked out.
#[derive(Debug)]
pub struct Config {
    model: ModelFlags,
    adapters: AdapterFlags,
    gpu: GpuFlags,
    pub shards: Shards,
    pub address: SocketAddr,
    pub http: Http,
    pub otlp: Option<Otlp>,
    pub limits: Limits,
    pub owner_fd: Option<RawFd>,
    pub recovery: RecoveryFlags,
    pub report: ReportFlags,
    /// About the flags, to be logged once there is a log.
    pub warnings: Vec<String>,
}

/// Serves a large language model over HTTP.
#[derive(Debug, Parser)]
#[command(name = "text-gen-launcher", version, next_line_help = true, max_term_width = 120)]
struct Flags {
    #[command(flatten, next_help_heading = "Model")]
    model: ModelFlags,
    #[command(flatten, next_help_heading = "LoRA adapters")]
    adapters: AdapterFlags,
    #[command(flatten, next_help_heading = "Shards")]
    shards: Shards,
    #[command(flatten, next_help_heading = "GPUs")]
    gpu: GpuFlags,
    #[command(flatten, next_help_heading = "Several machines")]
    ray: RayFlags,
    #[command(flatten, next_help_heading = "Server")]
    server: ServerFlags,
    #[command(flatten, next_help_heading = "Limits on a request")]
    limits: LimitFlags,
    #[command(flatten, next_help_heading = "Timeouts and restarts")]
    recovery: RecoveryFlags,
    #[command(flatten, next_help_heading = "Checks, logs and traces")]
    report: ReportFlags,
}

const EPILOGUE: &str = "\
Each flag can also be set by a variable: --max-total-tokens by MAX_TOTAL_TOKENS, and so on. The flag wins.
LOG_LEVEL is error, warn, info (the default), debug, or a tracing filter. HF_TOKEN opens private and gated models.
The common flags of vLLM and llama.cpp work too, and any other of theirs gets a message that says what to use.

Example:
  text-gen-launcher --model-id HuggingFaceTB/SmolLM2-135M-Instruct --num-shard 2";

impl Config {
    pub fn parse(args: Vec<OsString>) -> Result<Self, clap::Error> {
        let command = unused::add_to(Flags::command());
        let epilogue = format!("{}\n{EPILOGUE}", unused::help(command.get_styles().get_header()));
        let mut command = command.after_help(epilogue).mut_args(variables::choose);
        let translation = foreign::translate(args, &command);
        let translation = translation.map_err(|message| command.error(ErrorKind::UnknownArgument, message))?;
        let matches = command.try_get_matches_from_mut(translation.args)?;
        let flags = Flags::from_arg_matches(&matches)?;
        let config =
            unused::check(&matches).and_then(|warnings| flags.resolve([translation.warnings, warnings].concat()));
        config.map_err(|message| command.error(ErrorKind::ArgumentConflict, message))
    }
}

impl Flags {
    fn resolve(self, mut warnings: Vec<String>) -> Result<Config, String> {
        let Self { mut model, mut adapters, mut shards, mut gpu, ray, server, limits, recovery, report } = self;
        warnings.extend(variables::warnings());
        model.resolve(&mut warnings)?;
        shards.resolve(ray.resolve())?;
        gpu.resolve();
        let address = server.address(&mut warnings);
        let http = server.http(address.ip())?;
        foreign::check_variables(http.api_key.is_some(), address.ip().to_canonical().is_loopback(), &mut warnings)?;
        adapters
            .resolve(&Vec::from_iter(http.served_model_names.iter().chain([&model.model_id]).map(String::as_str)))?;
        Ok(Config {
            http: Http { lora_directory: adapters.lora_directory.clone(), ..http },
            adapters,
            shards,
            model,
            gpu,
            address,
            otlp: report.otlp(),
            limits: limits::resolve(limits)?,
            owner_fd: server.owner_fd,
            recovery,
            report,
            warnings,
        })
    }
}

/// Reads `line` alone, whatever variables are set.
#[cfg(test)]
fn try_flags(line: &str) -> Result<Flags, clap::Error> {
    let command = Flags::command().mut_args(|arg| arg.env(None));
    Flags::from_arg_matches(&command.try_get_matches_from(format!("launcher --model-id m {line}").split_whitespace())?)
}

#[cfg(test)]
fn flags(line: &str) -> Flags {
    try_flags(line).unwrap()
}
