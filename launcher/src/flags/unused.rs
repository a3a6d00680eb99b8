//! TGI's flags that text-gen has no use for. Tuning hints are ignored with a warning, and the rest are refused.

use clap::{
    Arg, ArgAction, ArgMatches, Command,
    builder::{BoolishValueParser, styling::Style},
};

struct Unused {
    name: &'static str,
    is_switch: bool,
    variable: Option<&'static str>,
}

const fn option(name: &'static str, variable: &'static str) -> Unused {
    Unused { name, is_switch: false, variable: Some(variable) }
}

const fn switch(name: &'static str, variable: &'static str) -> Unused {
    Unused { name, is_switch: true, variable: Some(variable) }
}

/// Such a variable may be meant for ngrok's own program, and TGI reads it only together with `--ngrok`.
const fn tunnel(name: &'static str) -> Unused {
    Unused { name, is_switch: false, variable: None }
}

/// Flags that share a reason.
type Table = &'static [(&'static [Unused], &'static str)];

const IGNORED: Table = &[
    (
        &[option("waiting-served-ratio", "WAITING_SERVED_RATIO"), option("max-waiting-tokens", "MAX_WAITING_TOKENS")],
        "new prompts join the running batch at the next step",
    ),
    (&[switch("enable-prefill-logprobs", "ENABLE_PREFILL_LOGPROBS")], "a prompt's logprobs can always be asked for"),
    (&[switch("enable-cuda-graphs", "ENABLE_CUDA_GRAPHS")], "--cuda-graphs decides that"),
    (&[switch("disable-custom-kernels", "DISABLE_CUSTOM_KERNELS")], "--attention chooses the kernel"),
    (&[option("master-addr", "MASTER_ADDR"), option("master-port", "MASTER_PORT")], "the shards need no port to meet"),
    (&[option("prometheus-port", "PROMETHEUS_PORT")], "metrics are at /metrics on the main port"),
    (
        &[
            option("usage-stats", "USAGE_STATS"),
            switch("disable-usage-stats", "DISABLE_USAGE_STATS"),
            switch("disable-crash-reports", "DISABLE_CRASH_REPORTS"),
        ],
        "text-gen sends no statistics or reports",
    ),
];

const REFUSED: Table = &[(
    &[
        switch("ngrok", "NGROK"),
        tunnel("ngrok-authtoken"),
        tunnel("ngrok-edge"),
        tunnel("ngrok-domain"),
        tunnel("ngrok-username"),
        tunnel("ngrok-password"),
    ],
    "text-gen opens no tunnel. Run ngrok beside it, and set --api-key",
)];

fn rows(table: Table) -> impl Iterator<Item = (&'static Unused, &'static str)> {
    table.iter().flat_map(|(flags, reason)| flags.iter().map(move |flag| (flag, *reason)))
}

pub fn add_to(command: Command) -> Command {
    command.args(rows(IGNORED).chain(rows(REFUSED)).map(|(flag, _)| {
        let arg = Arg::new(flag.name).long(flag.name).hide(true);
        let arg = if let Some(variable) = flag.variable { arg.env(variable) } else { arg };
        // Values are not read: Kubernetes sets PROMETHEUS_PORT to a URL if there is a service of that name.
        if flag.is_switch { arg.action(ArgAction::SetTrue).value_parser(BoolishValueParser::new()) } else { arg }
    }))
}

/// The warnings, or the refusal.
pub fn check(matches: &ArgMatches) -> Result<Vec<String>, String> {
    let given = |table| {
        let is_given = |flag: &Unused| {
            if flag.is_switch { matches.get_flag(flag.name) } else { matches.contains_id(flag.name) }
        };
        rows(table).filter(move |(flag, _)| is_given(flag)).map(|(flag, reason)| {
            let variable = flag.variable.map(|name| format!(" (or {name})")).unwrap_or_default();
            (format!("--{}{variable}", flag.name), reason)
        })
    };
    match given(REFUSED).next() {
        Some((flag, reason)) => Err(format!("{flag} is not supported: {reason}")),
        None => Ok(given(IGNORED).map(|(flag, reason)| format!("Ignoring {flag}: {reason}")).collect()),
    }
}

/// Their names alone, so that they do not crowd out the flags that matter.
pub fn help(heading: &Style) -> String {
    let section = |title, table| {
        let names: Vec<_> = rows(table).map(|(flag, _)| format!("--{}", flag.name)).collect();
        let lines: Vec<_> = names.chunks(3).map(|names| names.join(", ")).collect();
        format!("{heading}{title}:{heading:#}\n  {}\n", lines.join(",\n  "))
    };
    [section("TGI's flags that are ignored with a warning", IGNORED), section("TGI's flags that are refused", REFUSED)]
        .join("\n")
}
