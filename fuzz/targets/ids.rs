//! An id that is accepted reads back as itself, in any case, and stays within its group.
#![no_main]

use azure_ccm_arm::{Kind, ResourceId};
use azure_ccm_vmset::ProviderId;

const STARTS: [&str; 4] = [
    "",
    "/subscriptions/s/resourceGroups/",
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/",
    "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachineScaleSets/",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    text.parse::<ProviderId>().ok();
    for path in STARTS.map(|start| format!("{start}{text}")) {
        if let Ok(id) = path.parse::<ResourceId>() {
            assert_eq!(id.to_string(), path);
            assert_eq!(path.to_ascii_uppercase().parse::<ResourceId>().ok().as_ref(), Some(&id));
            assert!(id.parent().is_none_or(|parent| id.is_within(&parent) && !parent.is_within(&id)));
            let group = id.group().expect("it has a group");
            assert!(id.kind() != Some(Kind::VirtualMachine) || id == group.resource(Kind::VirtualMachine, id.name()));
        }
        if let Ok(id) = format!("azure://{path}").parse::<ProviderId>() {
            assert_eq!(id.to_string().parse().as_ref(), Ok(&id));
            assert!(ProviderId::of(id.vm()).is_err() || ProviderId::of(id.vm()).as_ref() == Ok(&id));
        }
    }
});
