//! The gRPC contract between router and shards, generated from `shard.proto`.

tonic::include_proto!("text_gen.v1");

/// The metadata in which a call over TCP carries the launch's secret.
pub const SECRET_KEY: &str = "text-gen-secret";
