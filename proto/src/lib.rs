//! The gRPC contract between router and shards, generated from `shard.proto`.

tonic::include_proto!("text_gen.v1");
