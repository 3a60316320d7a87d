//! The Node that a group would add, so that cluster-autoscaler can tell whether a pod would fit on it.

use std::collections::BTreeMap;

use azure_ccm_arm::{Name, Tags};
use azure_ccm_inventory::Size;
use azure_ccm_vmset::scaling::ScaleSet;

use crate::proto::{Node, node};

pub(crate) const GPU_LABEL: &str = "kubernetes.azure.com/accelerator";
const TAG_PREFIX: &str = "k8s.io_cluster-autoscaler_node-template_";
const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "NoExecute", "PreferNoSchedule"];
const QUANTITY_UNITS: [&str; 16] =
    ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const FPGA_RESOURCE: &str = "xilinx.com/fpga-xilinx_u250_gen3x16_xdma_shell_2_1-0";
const GPU_RESOURCE: &str = "nvidia.com/gpu";

/// The tags whose keys begin with cluster-autoscaler's prefix and then `section`, by the rest of their keys.
pub(crate) fn prefixed_tags<'a>(tags: &'a Tags, section: &str) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
    let prefix = format!("{TAG_PREFIX}{section}_");
    tags.iter().filter_map(move |(key, value)| {
        let rest = key.as_str().strip_prefix(&prefix).filter(|rest| !rest.is_empty())?;
        Some((rest, value.as_deref().unwrap_or_default()))
    })
}

/// The key of a tag cannot hold a slash, so `_` stands for one, and `~2` for `_`.
fn unescape_key(key: &str) -> String {
    key.replace('_', "/").replace("~2", "_")
}

/// The Node that a scale set would add in `zone`, such as `1`.
pub(crate) fn scale_set_node(set: &ScaleSet, size: &Size, zone: Option<&str>) -> Node {
    let name = node_name(&set.id.name());
    let labels = labels(set, size, zone, &name);
    let taints = prefixed_tags(&set.tags, "taint").filter_map(|(key, value)| taint(key, value)).collect();
    ready_node(name, labels, taints, capacity(set, size))
}

/// A Node on which no pod fits, for a group without a model. Cluster-autoscaler asks for a template only while the group
/// has no Ready Node to copy, and then does not grow it. The status `Unimplemented` would mean the same, but releases
/// before 1.29 take that for a failure, and stop scaling every group.
pub(crate) fn node_without_room(group: &Name) -> Node {
    let name = node_name(group);
    let labels = BTreeMap::from([("kubernetes.io/hostname".to_owned(), name.clone())]);
    let capacity = ["cpu", "memory", "pods"].map(|resource| (resource.to_owned(), "0".to_owned()));
    ready_node(name, labels, Vec::new(), capacity.into())
}

fn node_name(group: &Name) -> String {
    format!("{}-template", group.as_str().to_lowercase())
}

fn ready_node(
    name: String,
    labels: BTreeMap<String, String>,
    taints: Vec<node::Taint>,
    capacity: BTreeMap<String, String>,
) -> Node {
    let conditions =
        [("Ready", "True"), ("NetworkUnavailable", "False"), ("DiskPressure", "False"), ("MemoryPressure", "False")];
    let conditions = conditions.map(|(kind, status)| node::Condition { r#type: kind.into(), status: status.into() });
    let capacity: BTreeMap<_, _> =
        capacity.into_iter().map(|(name, string)| (name, node::Quantity { string })).collect();
    Node {
        metadata: Some(node::Metadata { name, labels }),
        spec: Some(node::Spec { taints }),
        status: Some(node::Status { allocatable: capacity.clone(), capacity, conditions: conditions.into() }),
    }
}

fn taint(key: &str, value_and_effect: &str) -> Option<node::Taint> {
    let (value, effect) = value_and_effect.rsplit_once(':').filter(|(_, effect)| TAINT_EFFECTS.contains(effect))?;
    Some(node::Taint { key: unescape_key(key), value: value.into(), effect: effect.into() })
}

fn has_fpgas(set: &ScaleSet) -> bool {
    set.model.size.starts_with("Standard_NP")
}

fn capacity(set: &ScaleSet, size: &Size) -> BTreeMap<String, String> {
    let accelerator = if has_fpgas(set) { FPGA_RESOURCE } else { GPU_RESOURCE };
    let mut capacity = BTreeMap::from([
        ("cpu".to_owned(), size.cpus.to_string()),
        ("memory".to_owned(), format!("{}Mi", size.memory_mib)),
        ("pods".to_owned(), "110".to_owned()),
        (accelerator.to_owned(), size.accelerators.to_string()),
    ]);
    if let Some(gib) = set.model.os_disk.size_gib {
        capacity.insert("ephemeral-storage".to_owned(), format!("{gib}Gi"));
    }
    // A quantity that cluster-autoscaler cannot parse would cost it the whole template.
    for (key, quantity) in prefixed_tags(&set.tags, "resources").filter(|(_, value)| is_quantity(value)) {
        capacity.insert(key.replace("~2", "/").replace('_', "/"), quantity.to_owned());
    }
    capacity
}

fn is_quantity(text: &str) -> bool {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    let is_number = number.starts_with(|c: char| c.is_ascii_digit()) && number.parse::<f64>().is_ok();
    let has_exponent_and_unit = number.contains(['e', 'E']) && !unit.is_empty();
    is_number && QUANTITY_UNITS.contains(&unit) && !has_exponent_and_unit
}

/// Later labels win: the standard ones, AKS's, the set's tags, and then the tags that are meant as labels.
fn labels(set: &ScaleSet, size: &Size, zone: Option<&str>, name: &str) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    let mut add =
        |keys: &[&str], value: &str| labels.extend(keys.iter().map(|key| ((*key).to_owned(), value.to_owned())));

    let model = &set.model;
    let region = model.location.as_str().to_lowercase().replace(' ', "");
    let zone = zone.map(|zone| format!("{region}-{zone}"));
    add(&["kubernetes.io/arch", "beta.kubernetes.io/arch"], if size.is_arm { "arm64" } else { "amd64" });
    add(&["kubernetes.io/os", "beta.kubernetes.io/os"], if model.is_windows { "windows" } else { "linux" });
    add(&["kubernetes.io/hostname"], name);
    add(&["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"], model.size.as_str());
    add(&["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"], &region);
    add(&["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"], zone.as_deref().unwrap_or("0"));
    add(&["topology.disk.csi.azure.com/zone"], zone.as_deref().unwrap_or_default());

    for (key, value) in aks_labels(set, size) {
        add(&[key, &format!("kubernetes.azure.com/{key}")], value);
    }
    for (key, value) in &set.tags {
        add(&[key.as_str()], value.as_deref().unwrap_or_default());
    }
    for (key, value) in prefixed_tags(&set.tags, "label") {
        add(&[&unescape_key(key)], value);
    }
    labels
}

/// The labels that AKS and aks-engine give their Nodes.
fn aks_labels<'a>(set: &'a ScaleSet, size: &Size) -> Vec<(&'static str, &'a str)> {
    let os_disk = &set.model.os_disk;
    let mut labels = vec![("storageprofile", if os_disk.ephemeral.is_some() { "ephemeral" } else { "managed" })];
    let tag = |key: &str| set.tags.get(&key.into())?.as_deref();
    if let Some(pool) = tag("aks-managed-poolName").or_else(|| tag("poolName")) {
        labels.push(("agentpool", pool));
    }
    if !os_disk.managed.tier.is_absent() {
        labels.push(("storagetier", os_disk.managed.tier.as_str()));
    }
    if size.accelerators > 0 && !has_fpgas(set) {
        labels.push(("accelerator", "nvidia"));
    }
    labels
}
