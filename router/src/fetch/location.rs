//! Reads the URL that a client gives, and the one that a redirect names.

use axum::http::Uri;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const MAX_BYTES: usize = 16 << 10;
/// What people leave unescaped in a path, besides letters outside ASCII. Browsers escape these for them.
const UNESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'\\');
const NOT_A_URL: &str = "is neither a `data:` URL nor an `https` URL";

pub struct Location {
    pub is_tls: bool,
    /// An IPv6 address keeps its brackets.
    pub host: String,
    pub port: u16,
    /// For the header `Host`.
    pub authority: String,
    /// The path and the query.
    pub target: String,
}

impl Location {
    /// The error continues a sentence about the URL.
    pub fn parse(url: &str) -> Result<Self, &'static str> {
        if url.len() > MAX_BYTES {
            return Err(NOT_A_URL);
        }
        let uri: Uri = utf8_percent_encode(url.trim(), UNESCAPED).to_string().parse().map_err(|_| NOT_A_URL)?;
        let (is_tls, authority) = match (uri.scheme_str(), uri.authority()) {
            (Some(scheme @ ("http" | "https")), Some(authority)) => (scheme == "https", authority),
            _ => return Err(NOT_A_URL),
        };
        let (host, port) = (authority.host(), authority.port_u16());
        if host.is_empty() || *authority != port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")) {
            return Err("has more than a host and a port before its path, such as a password");
        }
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self {
            is_tls,
            host: host.to_owned(),
            port: port.unwrap_or(if is_tls { 443 } else { 80 }),
            authority: authority.to_string(),
            target: format!("{}{query}", uri.path()),
        })
    }

    /// Where a reference that may be relative leads from here.
    pub fn join(&self, reference: &str) -> Result<Self, &'static str> {
        let (scheme, authority) = (if self.is_tls { "https" } else { "http" }, &self.authority);
        if reference.split(['/', '?', '#']).next().is_some_and(|start| start.contains(':')) {
            return Self::parse(reference);
        }
        if reference.starts_with("//") {
            return Self::parse(&format!("{scheme}:{reference}"));
        }
        let own = self.target.split('?').next().unwrap_or_default();
        let (path, rest) = reference.split_at(reference.find(['?', '#']).unwrap_or(reference.len()));
        let path = match path {
            "" => own.to_owned(),
            _ if path.starts_with('/') => path.to_owned(),
            _ => format!("{}/{path}", own.rsplit_once('/').map_or("", |(folder, _)| folder)),
        };
        let mut segments = Vec::new();
        for segment in path.split('/').skip(1) {
            match segment {
                "." => {}
                ".." => drop(segments.pop()),
                name => segments.push(name),
            }
        }
        Self::parse(&format!("{scheme}://{authority}/{}{rest}", segments.join("/")))
    }

    /// The host as a resolver and TLS take it.
    pub fn name(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }
}
