//! Another program that links these crates: it makes a disk, attaches it to a VM, and takes both steps back.
//!
//! With no arguments it runs against the simulator. `attach CLOUD_CONFIG PROVIDER_ID` runs against the cloud that the
//! config describes.

use anyhow::{Result, bail};
use azure_ccm_arm::{Call, Kind, Priority, disks::Disk};
use azure_ccm_config::Config;
use azure_ccm_disks::{Disks, Options};
use azure_ccm_vmset::{Freshness, ProviderId, Read, Registry};

#[tokio::main]
async fn main() -> Result<()> {
    let (config, inventory, machine): (Config, _, ProviderId) = match &std::env::args().skip(1).collect::<Vec<_>>()[..]
    {
        [] => {
            let sim = azure_ccm_arm_sim::Sim::new();
            let machine = sim.add_vm("worker", "worker").provider_id().parse()?;
            (Config::default(), azure_ccm_vmset::conformance::inventory(&sim), machine)
        }
        [path, machine] => {
            let config = Config::load(path.as_ref())?.config;
            let client = azure_ccm_connect::client(&config)?;
            (config.clone(), azure_ccm_connect::inventory(&config, client), machine.parse()?)
        }
        _ => bail!("usage: attach [CLOUD_CONFIG PROVIDER_ID]"),
    };
    let client = inventory.client().clone();
    let registry = Registry::new(inventory.clone(), azure_ccm_connect::built_in_kinds(&config, &inventory));
    let disks = Disks::new(registry.clone());
    let call = Call::new(Priority::Normal).because("an example");

    let vm = registry.machine(&machine, Read::new(Freshness::Ttl, Priority::Normal)).await?;
    let Some(group) = machine.vm().group() else { bail!("{machine} has no resource group") };
    let id = group.resource(Kind::Disk, "azure-ccm-example");
    let disk = Disk {
        zones: vm.zone.iter().map(|zone| zone.to_string()).collect(),
        ..Disk::empty(vm.location.as_str(), "StandardSSD_LRS", 4)
    };
    client.disks().create(&id, &disk, &call).await?;
    println!("attached at LUN {}", disks.attach(&machine, &id, Options::default()).await?);
    disks.detach(&machine, &id, false).await?;
    println!("now {:?}", disks.attachment(&machine, &id).await?);
    Ok(client.disks().delete(&id, &call).await?)
}
