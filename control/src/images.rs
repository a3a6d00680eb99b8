//! What the images of a request may be, and where they may come from.

use clap::Args;
use serde::{Deserialize, Serialize};

use crate::parsers::positive;

const HEADING: &str = "Images";
const MAX_IMAGES: u32 = 32;
const MAX_BYTES: u32 = 20_000_000;
const MAX_PIXELS: u32 = 64_000_000;
const FETCH_SECONDS: u32 = 10;

/// Each field declares a flag of the launcher. The shards enforce the limits on pixels and tokens.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[serde(default)]
pub struct Images {
    /// Images in one request; 0 turns images off
    #[arg(help_heading = HEADING, long, env, value_name = "N", default_value_t = MAX_IMAGES)]
    pub max_images: u32,
    /// The size of an image's file
    #[arg(help_heading = HEADING, long, env, value_name = "BYTES", default_value_t = MAX_BYTES, value_parser = positive())]
    pub max_image_bytes: u32,
    /// An image's width times its height
    #[arg(help_heading = HEADING, long, env, value_name = "N", default_value_t = MAX_PIXELS, value_parser = positive())]
    pub max_image_pixels: u32,
    /// Larger images are scaled down to this many tokens [default: 4096, or three quarters of the longest prompt if that is less]
    #[arg(help_heading = HEADING, long, env, value_name = "N", value_parser = positive())]
    pub max_image_tokens: Option<u32>,
    /// The memory for the embeddings of images, both those in use and recent ones [default: a sixteenth of the free memory]
    #[arg(help_heading = HEADING, long, env, value_name = "BYTES", value_parser = clap::value_parser!(u64).range(1..))]
    pub image_cache_size: Option<u64>,
    /// How long it may take to fetch an image from a URL; with 0, only data: URLs are taken
    #[arg(help_heading = HEADING, long, env, value_name = "SECONDS", default_value_t = FETCH_SECONDS)]
    pub image_fetch_timeout: u32,
    /// Hosts that images may be fetched from even at a private address, or by plain http. A port narrows an entry, and
    /// .example.com takes in its subdomains. May be repeated [default: none]
    #[arg(help_heading = HEADING, long, env, value_name = "HOST,...", value_delimiter = ',', value_parser = HostPattern::parse)]
    pub allowed_image_hosts: Vec<HostPattern>,
}

impl Default for Images {
    fn default() -> Self {
        Self {
            max_images: MAX_IMAGES,
            max_image_bytes: MAX_BYTES,
            max_image_pixels: MAX_PIXELS,
            max_image_tokens: None,
            image_cache_size: None,
            image_fetch_timeout: FETCH_SECONDS,
            allowed_image_hosts: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostPattern {
    name: String,
    port: Option<u16>,
}

impl HostPattern {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let wrong = "it must be like images.internal, .example.com, 10.0.0.7:9000 or [fd00::7]";
        let authority: http::uri::Authority = text.trim().parse().map_err(|_| wrong)?;
        let (host, port) = (authority.host(), authority.port_u16());
        let is_bare = authority == port.map_or_else(|| host.to_owned(), |port| format!("{host}:{port}"));
        let name = normal(host);
        if is_bare && !name.is_empty() && !name.contains('*') { Ok(Self { name, port }) } else { Err(wrong) }
    }

    /// `host` is as a URL has it.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        let host = normal(host);
        let is_named = match self.name.strip_prefix('.') {
            Some(domain) => host == domain || host.ends_with(&self.name),
            None => host == self.name,
        };
        is_named && self.port.is_none_or(|listed| listed == port)
    }
}

fn normal(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_host_takes_in_only_what_it_names() {
        for (pattern, host, port, is_match) in [
            ("Pictures.test", "pictures.TEST.", 80, true),
            ("pictures.test", "a.pictures.test", 80, false),
            (".pictures.test", "a.pictures.test", 80, true),
            (".pictures.test", "mypictures.test", 80, false),
            ("10.0.0.7:9000", "10.0.0.7", 9000, true),
            ("10.0.0.7:9000", "10.0.0.7", 22, false),
            ("[fd00::7]", "[fd00::7]", 443, true),
        ] {
            assert_eq!(HostPattern::parse(pattern).unwrap().matches(host, port), is_match, "{pattern} {host}");
        }
        for wrong in ["", ".", "*", "https://a.test", "a.test/b", "me@a.test", "a.test:x", "fd00::7"] {
            assert!(HostPattern::parse(wrong).is_err(), "{wrong}");
        }
    }
}
