//! The gRPC contract between router and shards, generated from `shard.proto`.

#![expect(clippy::large_enum_variant, reason = "nearly every `RunRequest` is the large variant, a step")]

tonic::include_proto!("text_gen.v1");

/// The metadata in which a call over TCP carries the launch's secret.
pub const SECRET_KEY: &str = "text-gen-secret";
