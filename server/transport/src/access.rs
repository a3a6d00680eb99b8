//! Keeps a shard that listens on TCP to the router of its own launch.

use std::io;

use subtle::ConstantTimeEq;
use text_gen_proto::SECRET_KEY;
use tonic::{Request, Status, service::Interceptor};

/// Decides on a call's headers, so that no message of a stranger is read.
#[derive(Clone)]
pub struct Guard(Option<String>);

impl Guard {
    pub fn open() -> Self {
        Self(None)
    }

    pub fn demanding(secret: &str) -> io::Result<Self> {
        if secret.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a shard that listens on TCP needs a secret"));
        }
        Ok(Self(Some(secret.to_owned())))
    }
}

impl Interceptor for Guard {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let given = request.metadata().get(SECRET_KEY).map(|value| value.as_bytes()).unwrap_or_default();
        if self.0.as_ref().is_none_or(|secret| secret.as_bytes().ct_eq(given).into()) {
            Ok(request)
        } else {
            Err(Status::unauthenticated("This shard serves only the router that it was started for"))
        }
    }
}
