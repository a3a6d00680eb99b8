//! Where the server listens, who may call it, and what it reports.

use std::{
    collections::HashSet,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use clap::{
    Args,
    builder::{BoolishValueParser, NonEmptyStringValueParser},
};
use http::Uri;
use text_gen_control::{Http, Otlp, Secret};

use super::variables;

const OTLP_PORT: u16 = 4317;

#[derive(Debug, Args)]
pub struct ServerFlags {
    /// The IP address to listen on; 0.0.0.0 admits other machines
    #[arg(long, env, value_name = "ADDRESS", default_value = "127.0.0.1")]
    hostname: String,
    /// The port to listen on; 0 picks a free one
    #[arg(long, short, env, default_value_t = 3000)]
    port: u16,
    /// Every request but the probes and the static pages must then carry "Authorization: Bearer KEY" or
    /// "X-Api-Key: KEY". The variable keeps it out of the list of processes
    #[arg(long, env, value_name = "KEY")]
    api_key: Option<Secret>,
    /// The names by which a server with no key may be called, besides localhost and IP addresses. .example.com takes
    /// in its subdomains, and * is any. May be repeated [default: none on a loopback address, else *]
    #[arg(long, env, value_name = "NAME,...", value_delimiter = ',', value_parser = host)]
    allowed_hosts: Vec<String>,
    /// Origins whose web pages may call the server, or *. May be repeated [default: none]
    #[arg(long, env, value_name = "ORIGIN,...", value_delimiter = ',', value_parser = origin)]
    cors_allow_origin: Vec<String>,
    /// The names that /v1/models lists. Replies carry the first. Without adapters, requests may give any name
    /// [default: the model]
    #[arg(long, env, value_name = "NAME", num_args = 1.., value_delimiter = ',', value_parser = model_name)]
    served_model_name: Vec<String>,
    /// The memory for the responses that /v1/responses stores; 0 stores none [default: 256 MiB, or less if memory is short]
    #[arg(long, env, value_name = "BYTES")]
    response_store_size: Option<usize>,
    /// An inherited socket that leads to the program that started the launcher
    #[arg(long, hide = true, value_parser = clap::value_parser!(i32).range(3..))]
    pub owner_fd: Option<i32>,
}

#[derive(Debug, Args)]
pub struct ReportFlags {
    /// Only check that the model can be served with these flags, and print the plan or the faults. Has no variable
    #[arg(long)]
    pub check: bool,
    /// Log the versions and the hardware, and then start as usual. Has no variable
    #[arg(long, short)]
    pub env: bool,
    /// Write the log, and the result of --check, as JSON
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    /// Send OpenTelemetry traces to this collector over gRPC, such as http://localhost:4317
    #[arg(long, env, value_name = "URL", value_parser = collector)]
    otlp_endpoint: Option<String>,
    /// The service's name in traces
    #[arg(long, env, value_name = "NAME", default_value = "text-generation-inference.router")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub otlp_service_name: String,
}

impl ServerFlags {
    pub fn address(&self, warnings: &mut Vec<String>) -> SocketAddr {
        let hostname = &self.hostname;
        let ip = hostname.trim_matches(['[', ']']).parse().unwrap_or_else(|_| {
            // Containers set HOSTNAME to their own name, so a name cannot be an error.
            if hostname != "localhost" {
                warnings.push(format!(
                    "--hostname (or HOSTNAME) is {hostname:?}, which is not an IP address; using 127.0.0.1"
                ));
            }
            Ipv4Addr::LOCALHOST.into()
        });
        SocketAddr::new(ip, self.port)
    }

    pub fn http(&self, ip: IpAddr) -> Result<Http, String> {
        // Not a value parser, whose errors quote the value.
        self.api_key.as_ref().map_or(Ok(()), |key| check_key(key.reveal()))?;
        // Any page that the user visits can reach a loopback address, but it does not know the key.
        let is_private = ip.to_canonical().is_loopback() || !self.allowed_hosts.is_empty();
        let checks_hosts = is_private && self.api_key.is_none() && !self.allowed_hosts.iter().any(|host| host == "*");
        let mut seen = HashSet::new();
        Ok(Http {
            api_key: self.api_key.clone(),
            allowed_hosts: checks_hosts.then(|| self.allowed_hosts.clone()),
            cors_origins: self.cors_allow_origin.clone(),
            predict_route: variables::route("AIP_PREDICT_ROUTE")?,
            health_route: variables::route("AIP_HEALTH_ROUTE")?,
            served_model_names: self.served_model_name.iter().filter(|name| seen.insert(*name)).cloned().collect(),
            response_store_bytes: self.response_store_size,
            lora_directory: None,
        })
    }
}

impl ReportFlags {
    pub fn otlp(&self) -> Option<Otlp> {
        Some(Otlp { endpoint: self.otlp_endpoint.clone()?, service_name: self.otlp_service_name.clone() })
    }
}

fn check_key(key: &str) -> Result<(), &'static str> {
    if key.trim().is_empty() {
        Err("--api-key (or API_KEY) is set but empty, as when a secret has failed to load. Give it a key, or unset it \
             to serve without one")
    } else if !fits_header(key) {
        Err("--api-key (or API_KEY) cannot be sent in a header. It must be printable ASCII, without a space or a line \
             break at either end")
    } else {
        Ok(())
    }
}

fn fits_header(key: &str) -> bool {
    key.trim() == key && key.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
}

fn model_name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name cannot be empty")
}

/// Without its port, which a proxy may change.
fn host(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    if text == "*" {
        return Ok(text);
    }
    let name = parts(&format!("http://{text}")).map(|(_, name, _)| name.trim_end_matches('.').to_owned());
    name.filter(|name| !name.is_empty()).ok_or("it must be *, or a name like llm.example.com or .example.com")
}

/// In the spelling that a browser sends.
fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    if matches!(text.as_str(), "*" | "null") {
        return Ok(text);
    }
    let (scheme, host, port) = parts(&text).ok_or("it must be * or like https://example.com, with no path")?;
    Ok(match (scheme.as_str(), port) {
        ("http", Some(80)) | ("https", Some(443)) | (_, None) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    })
}

/// In one spelling, since the exporters of the router and of the shards fill in what is left out differently.
fn collector(text: &str) -> Result<String, &'static str> {
    let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    match parts(&url) {
        Some((scheme, ..)) if scheme == "https" => {
            Err("traces are sent without TLS. Give the http:// address of a collector that forwards them")
        }
        Some((scheme, host, port)) if matches!(scheme.as_str(), "http" | "grpc") => {
            Ok(format!("http://{host}:{}", port.unwrap_or(OTLP_PORT)))
        }
        _ => Err("it must be a collector's gRPC address, like http://localhost:4317, with no path"),
    }
}

/// The scheme, host and port of a URL that has nothing else.
fn parts(url: &str) -> Option<(String, String, Option<u16>)> {
    let uri: Uri = url.parse().ok()?;
    let (scheme, host, port) = (uri.scheme_str()?, uri.host()?, uri.port_u16());
    let authority = port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
    let is_bare = uri.authority()?.as_str() == authority && uri.path() == "/" && uri.query().is_none();
    (is_bare && !host.is_empty() && !host.contains('*')).then(|| (scheme.to_owned(), host.to_owned(), port))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flags::flags;

    #[test]
    fn hosts_are_checked_on_loopback_or_when_listed_unless_there_is_a_key() {
        let hosts = |line| flags(line).resolve(Vec::new()).unwrap().http.allowed_hosts.map(|hosts| hosts.join(" "));
        for line in ["", "--hostname [::1]", "--hostname ::ffff:127.0.0.2", "--hostname pod-7"] {
            assert_eq!(hosts(line).as_deref(), Some(""), "{line}");
        }
        for line in ["--hostname 0.0.0.0", "--api-key k", "--allowed-hosts a.test,*"] {
            assert_eq!(hosts(line), None, "{line}");
        }
        let listed = hosts("--hostname :: --allowed-hosts A.test.:8443,.b.test --allowed-hosts c");
        assert_eq!(listed.as_deref(), Some("a.test .b.test c"));
        for wrong in ["https://a.test", "a.test/app", "*.a.test", "a b", ".", ""] {
            assert!(host(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn no_origin_is_admitted_unless_it_is_listed() {
        let origins = |line| flags(line).resolve(Vec::new()).unwrap().http.cors_origins;
        assert!(origins("").is_empty() && origins("--hostname [::1]").is_empty());
        assert!(origins("--hostname 0.0.0.0").is_empty());
        assert_eq!(
            origins("--hostname :: --cors-allow-origin https://A.test:443/,null --cors-allow-origin http://b.test:81"),
            ["https://a.test", "null", "http://b.test:81"]
        );
        for wrong in ["a.test", "https://a.test/app", "https://*.a.test", "https://a.test:x", ""] {
            assert!(origin(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_collector_gets_a_scheme_and_a_port() {
        for given in ["otel", "otel:4317", "http://otel/", "grpc://otel:4317"] {
            assert_eq!(collector(given).as_deref(), Ok("http://otel:4317"));
        }
        assert_eq!(collector("[::1]:9").as_deref(), Ok("http://[::1]:9"));
        for wrong in ["https://otel", "http://otel:4318/v1/traces", "http://me:pw@otel", "otel:99999", ""] {
            assert!(collector(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_key_is_never_shown() {
        assert!(!format!("{:?}", flags("--api-key sesame").resolve(Vec::new()).unwrap()).contains("sesame"));
        assert!(!flags("--api-key sesamé").resolve(Vec::new()).unwrap_err().contains("sesam"));
        assert!(fits_header("open sesame") && !fits_header("sesame\n"));
    }
}
