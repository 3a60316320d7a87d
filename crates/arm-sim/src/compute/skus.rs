//! The sizes of VMs.

use serde_json::{Value, json};

/// The most data disks that a VM of any size takes.
pub(crate) const MAX_DATA_DISKS: usize = 8;

/// The answer to a list of `Microsoft.Compute/skus`.
pub(crate) fn skus() -> Value {
    json!({"value": [
        {"resourceType": "disks", "name": "Premium_LRS"},
        vm_size("Standard_D4s_v5", 4, 16.0, 0, "x64"),
        vm_size("Standard_D2ps_v5", 2, 8.0, 0, "Arm64"),
        vm_size("Standard_NC6s_v3", 6, 112.0, 1, "x64"),
    ]})
}

fn vm_size(name: &str, cpus: u32, memory_gb: f64, gpus: u32, architecture: &str) -> Value {
    let capabilities = [
        ("vCPUs", cpus.to_string()),
        ("MemoryGB", format!("{memory_gb:.1}")),
        ("GPUs", gpus.to_string()),
        ("MaxDataDiskCount", MAX_DATA_DISKS.to_string()),
        ("CpuArchitectureType", architecture.to_owned()),
    ];
    let capabilities = capabilities.map(|(name, value)| json!({"name": name, "value": value}));
    json!({"resourceType": "virtualMachines", "name": name, "capabilities": capabilities})
}
