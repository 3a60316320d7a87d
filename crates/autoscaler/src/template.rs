//! The Node that a scale set would add, so that the autoscaler can tell whether a pod would fit on it.

use std::collections::BTreeMap;

use azure_ccm_arm::Tags;
use azure_ccm_inventory::Size;
use azure_ccm_vmset::scaling::ScaleSet;

use crate::proto::{Node, node};

pub(crate) const GPU_LABEL: &str = "kubernetes.azure.com/accelerator";
const PREFIX: &str = "k8s.io_cluster-autoscaler_node-template_";

/// The tags that begin with the autoscaler's prefix and then `kind`, by the rest of their keys.
pub(crate) fn tagged<'a>(tags: &'a Tags, kind: &str) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
    let prefix = format!("{PREFIX}{kind}_");
    tags.iter().filter_map(move |(key, value)| {
        Some((
            key.as_str().strip_prefix(&prefix).filter(|rest| !rest.is_empty())?,
            value.as_deref().unwrap_or_default(),
        ))
    })
}

/// The key of a tag cannot hold a slash.
fn unescaped(key: &str) -> String {
    key.replace('_', "/").replace("~2", "_")
}

pub(crate) fn node(set: &ScaleSet, size: &Size) -> Node {
    let name = format!("{}-template", set.id.name().as_str().to_lowercase());
    let taint = |(key, value): (&str, &str)| {
        let (value, effect) = value
            .rsplit_once(':')
            .filter(|(_, effect)| ["NoSchedule", "NoExecute", "PreferNoSchedule"].contains(effect))?;
        Some(node::Taint { key: unescaped(key), value: value.into(), effect: effect.into() })
    };
    let conditions =
        [("Ready", "True"), ("NetworkUnavailable", "False"), ("DiskPressure", "False"), ("MemoryPressure", "False")];
    let conditions =
        conditions.map(|(kind, status)| node::Condition { r#type: kind.into(), status: status.into() }).into();
    let capacity = capacity(set, size);
    Node {
        metadata: Some(node::Metadata { labels: labels(set, size, &name), name }),
        spec: Some(node::Spec { taints: tagged(&set.tags, "taint").filter_map(taint).collect() }),
        status: Some(node::Status { allocatable: capacity.clone(), capacity, conditions }),
    }
}

fn has_fpgas(set: &ScaleSet) -> bool {
    set.model.size.starts_with("Standard_NP")
}

fn capacity(set: &ScaleSet, size: &Size) -> BTreeMap<String, node::Quantity> {
    let accelerator =
        if has_fpgas(set) { "xilinx.com/fpga-xilinx_u250_gen3x16_xdma_shell_2_1-0" } else { "nvidia.com/gpu" };
    let own = [
        ("cpu", size.cpus.to_string()),
        ("memory", format!("{}Mi", size.memory_mib)),
        ("pods", "110".into()),
        (accelerator, size.accelerators.to_string()),
    ];
    let storage = set.model.os_disk.size_gib.map(|gib| ("ephemeral-storage", format!("{gib}Gi")));
    // A quantity that the autoscaler cannot parse would cost it the whole template.
    let given = tagged(&set.tags, "resources")
        .filter(|(_, value)| is_quantity(value))
        .map(|(key, value)| (key.replace("~2", "/").replace('_', "/"), value.to_owned()));
    own.into_iter()
        .chain(storage)
        .map(|(key, value)| (key.to_owned(), value))
        .chain(given)
        .map(|(key, string)| (key, node::Quantity { string }))
        .collect()
}

fn is_quantity(text: &str) -> bool {
    let number = text.trim_end_matches(char::is_alphabetic);
    let is_unit = ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .contains(&&text[number.len()..]);
    is_unit
        && number.starts_with(|c: char| c.is_ascii_digit())
        && number.parse::<f64>().is_ok()
        && (number == text || !number.contains(['e', 'E']))
}

fn labels(set: &ScaleSet, size: &Size, name: &str) -> BTreeMap<String, String> {
    let model = &set.model;
    let region = model.location.as_str().to_lowercase().replace(' ', "");
    let zone = model.zones.iter().min().map(|zone| format!("{region}-{zone}"));
    let (architecture, os) =
        (if size.is_arm { "arm64" } else { "amd64" }, if model.is_windows { "windows" } else { "linux" });
    let mut labels = BTreeMap::new();
    let mut set_all =
        |keys: &[&str], value: &str| labels.extend(keys.iter().map(|key| ((*key).to_owned(), value.to_owned())));
    set_all(&["kubernetes.io/arch", "beta.kubernetes.io/arch"], architecture);
    set_all(&["kubernetes.io/os", "beta.kubernetes.io/os"], os);
    set_all(&["kubernetes.io/hostname"], name);
    set_all(&["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"], model.size.as_str());
    set_all(&["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"], &region);
    set_all(&["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"], zone.as_deref().unwrap_or("0"));
    set_all(&["topology.disk.csi.azure.com/zone"], zone.as_deref().unwrap_or_default());

    let tag = |key: &str| set.tags.get(&key.into())?.as_deref();
    let predicted = [
        ("agentpool", tag("aks-managed-poolName").or_else(|| tag("poolName"))),
        ("storageprofile", Some(if model.os_disk.ephemeral.is_some() { "ephemeral" } else { "managed" })),
        ("storagetier", Some(model.os_disk.managed.tier.as_str()).filter(|tier| !tier.is_empty())),
        ("accelerator", (size.accelerators > 0 && !has_fpgas(set)).then_some("nvidia")),
    ];
    for (key, value) in predicted.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        set_all(&[key, &format!("kubernetes.azure.com/{key}")], value);
    }
    set.tags.iter().for_each(|(key, value)| set_all(&[key.as_str()], value.as_deref().unwrap_or_default()));
    tagged(&set.tags, "label").for_each(|(key, value)| set_all(&[&unescaped(key)], value));
    labels
}
