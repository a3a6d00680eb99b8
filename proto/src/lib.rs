//! The gRPC contract between router and shards, generated from `shard.proto`.

tonic::include_proto!("text_gen.v1");

/// The metadata in which a call over TCP carries the launch's secret.
pub const SECRET_KEY: &str = "text-gen-secret";

/// The contract as a `FileDescriptorSet`. Python builds its message classes from this at run time, so there are
/// no generated stubs to go stale or to pin a protobuf release.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
