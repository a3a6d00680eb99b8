//! The gRPC contract between router and shards, generated from `shard.proto`.

#![expect(clippy::large_enum_variant, reason = "nearly every `RunRequest` is the large variant, a step")]

tonic::include_proto!("text_gen.v1");
