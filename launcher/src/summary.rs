//! What the launcher says when it is ready.

use std::{collections::BTreeSet, net::SocketAddr};

use text_gen_control::Ready;

use crate::{
    flags::{Config, Shards},
    listener,
};

pub fn text(config: &Config, model: &str, ready: &Ready, address: SocketAddr, hosts: &[&str]) -> String {
    let Ready { device, dtype, max_input_tokens, max_total_tokens, cache_tokens, .. } = ready;
    let url = listener::url(address);
    // Replicas may share a host.
    let hosts = Vec::from_iter(BTreeSet::from_iter(hosts.iter().copied()));
    let hosts = if hosts.is_empty() { String::new() } else { format!(", on {}", hosts.join(", ")) };
    let each = if config.shards.replicas > 1 { " in each replica" } else { "" };
    let longer = if max_total_tokens > cache_tokens {
        "; a request may be longer, since some layers keep only its end"
    } else {
        ""
    };
    let reach = if address.ip().is_loopback() { " (this machine only; --hostname 0.0.0.0 admits others)" } else { "" };
    let key = if config.http.api_key.is_some() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
    // Brackets in an IPv6 address mean something else to a shell.
    let target = if address.is_ipv6() { format!("'{url}/generate'") } else { format!("{url}/generate") };
    let new_tokens = (max_total_tokens / 2).min(20);
    let body = format!(r#"{{"inputs": "The sea is", "parameters": {{"max_new_tokens": {new_tokens}}}}}"#);
    let rows = [
        ("device", format!("{device}, {dtype}")),
        ("shards", format!("{}{hosts}", count_shards(&config.shards))),
        ("cache", format!("{cache_tokens} tokens{each}{longer}")),
        ("context", format!("{max_total_tokens} tokens a request, {max_input_tokens} of them in its prompt")),
        ("API", format!("{url}, and OpenAI's at {url}/v1{reach}")),
        ("chat", format!("{url}/playground")),
        ("docs", format!("{url}/docs")),
        ("try", format!("curl {target}{key} -H 'Content-Type: application/json' -d '{body}'")),
    ];
    rows.iter().fold(format!("Serving {model}:"), |text, (label, row)| format!("{text}\n  {label:<9}{row}"))
}

pub fn count_shards(Shards { count, replicas, .. }: &Shards) -> String {
    let shards = format!("{count} shard{}", if *count == 1 { "" } else { "s" });
    if *replicas == 1 { shards } else { format!("{replicas} replicas of {shards}") }
}
