//! Makes the gRPC code, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["externalgrpc.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().btree_map(".").build_transport(false).compile_fds(descriptors)?)
}
