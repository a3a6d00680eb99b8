//! Mutual TLS between the router and shards on other hosts.
//!
//! Each end makes a key of its own, and trusts only the other's self-signed certificate. So there is no authority, and
//! no private key crosses the network.

use serde::{Deserialize, Serialize};

use crate::Secret;

/// The name in every certificate. It is the certificate itself that tells one process from another.
pub const TLS_NAME: &str = "text-gen";

/// Both parts are in PEM.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub certificate: String,
    pub key: Secret,
}

impl Identity {
    /// It is valid from 1975 to 4096, so the hosts' clocks do not matter.
    pub fn generate() -> Self {
        let made = rcgen::generate_simple_self_signed([TLS_NAME.to_owned()]).expect("the system has random numbers");
        Self { certificate: made.cert.pem(), key: made.signing_key.serialize_pem().into() }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tls {
    pub router: Identity,
    /// By rank.
    pub shard_certificates: Vec<String>,
}
