//! The program with its surroundings replaced, for this project's simulation. No release has it.

use std::{error::Error, future::pending};

use azure_ccm_component::{fence::Fence, flags::parse};
use azure_ccm_imds::Client;
pub use azure_ccm_imds::simulation::StandIn;

use crate::{
    flags::{Flags, INERT},
    source::Source,
};

/// Runs the program with these flags, until it fails.
pub async fn run(flags: &str, kubernetes: kube::Client, metadata: StandIn) -> Result<(), Box<dyn Error>> {
    let arguments = ["simulated"].into_iter().chain(flags.split_whitespace());
    let flags = parse::<Flags>(INERT, arguments.map(Into::into))?.flags;
    flags.check()?;
    let client =
        || Client::new(flags.instance_metadata_endpoint.clone()).map(|client| client.answered_by(metadata.clone()));
    let source = Source::Metadata(client()?);
    let events_client = client()?;
    let clients = flags.kube.guard(kubernetes, Fence::new(false));
    Ok(crate::look_after_node(flags, source, events_client, clients, pending()).await?)
}
