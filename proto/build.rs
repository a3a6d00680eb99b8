//! Compiles the contract without `protoc`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=shard.proto");
    tonic_prost_build::configure().compile_fds(protox::compile(["shard.proto"], ["."])?)?;
    Ok(())
}
