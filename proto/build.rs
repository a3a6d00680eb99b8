//! Compiles the contract without `protoc`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shard.proto");
    // These are large, and are shared between requests and ranks without a copy.
    let shared = ["EncodeImageRequest.data", "EncodeImageResponse.embeddings", "Step.image_embeddings"];
    let builder = tonic_prost_build::configure();
    let builder = shared.iter().fold(builder, |builder, field| builder.bytes(format!(".text_gen.v1.{field}")));
    builder.compile_fds(protox::compile(["shard.proto"], ["."])?)?;
    Ok(())
}
