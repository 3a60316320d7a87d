//! Compares two documents in the fields that the product reads.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use azure_ccm_arm_sim::json::{items, text};
use serde_json::{Value, json};

use super::kinds::Model;

/// Fields whose value Azure chooses. The simulator must have one too, and must keep one that the recording has shown.
const CHOSEN_BY_AZURE: [&str; 5] = ["alias", "fqdn", "ipAddress", "privateIPAddress", "vmId"];

/// Fields that older API versions lack, each after the collection whose items have the field.
const NEWER_FIELDS: [(&str, &str); 17] = [
    ("backendaddresspools", "loadBalancerBackendAddresses"),
    ("datadisks", "toBeDetached"),
    ("frontendipconfigurations", "privateIPAddressVersion"),
    ("inboundnatpools", "enableFloatingIP"),
    ("inboundnatpools", "enableTcpReset"),
    ("inboundnatpools", "idleTimeoutInMinutes"),
    ("inboundnatrules", "enableTcpReset"),
    ("loadbalancerbackendaddresses", "etag"),
    ("loadbalancerbackendaddresses", "id"),
    ("loadbalancingrules", "backendAddressPools"),
    ("loadbalancingrules", "disableOutboundSnat"),
    ("loadbalancingrules", "enableTcpReset"),
    ("outboundrules", "enableTcpReset"),
    ("privatelinkservices", "enableProxyProtocol"),
    ("probes", "probeThreshold"),
    ("subnets", "privateLinkServiceNetworkPolicies"),
    ("virtualmachinescalesets", "orchestrationMode"),
];

/// Properties that the route controller reads without a model, each after the collection whose items have the property.
const READ_WITHOUT_MODEL: [(&str, &str); 3] =
    [("routetables", "subnets"), ("subnets", "ipConfigurations"), ("subnets", "routeTable")];

/// A step from a value to one of its parts.
#[derive(Clone)]
enum Step {
    Field(String),
    /// An item of an array, by the key that pairs the item with its counterpart.
    Item(String),
}

/// The fields that answers have shown, each after the collection whose item had the field, in lower case.
#[derive(Default)]
pub(super) struct ShownFields(HashSet<(String, String)>);

impl ShownFields {
    pub(super) fn add(&mut self, collection: &str, value: &Value) {
        for item in items(value) {
            self.add(collection, item);
        }
        for (field, value) in value.as_object().into_iter().flatten() {
            self.0.insert((collection.to_lowercase(), field.to_lowercase()));
            self.add(if value.is_array() && field != "value" { field } else { collection }, value);
        }
    }
}

/// Adds the values that a document has in the fields which Azure chooses.
pub(super) fn collect_chosen_values(value: &Value, chosen: &mut HashSet<String>) {
    for item in items(value) {
        collect_chosen_values(item, chosen);
    }
    for (field, value) in value.as_object().into_iter().flatten() {
        match value.as_str() {
            Some(value) if CHOSEN_BY_AZURE.contains(&field.as_str()) => {
                chosen.insert(value.to_owned());
            }
            _ => collect_chosen_values(value, chosen),
        }
    }
}

/// Compares a recorded document with the simulator's.
pub(super) struct Comparison<'a> {
    pub(super) model: Model,
    /// The collection that the documents lie in.
    pub(super) collection: &'a str,
    /// What the recording's answers of this API version have shown.
    pub(super) shown: &'a ShownFields,
    /// The values in [`CHOSEN_BY_AZURE`] fields that the recording has shown or sent before this answer.
    pub(super) known_values: &'a HashSet<String>,
}

impl Comparison<'_> {
    pub(super) fn differences(&self, recorded: &Value, simulated: &Value) -> Vec<String> {
        let mut differences = Vec::new();
        self.compare(&mut Vec::new(), recorded, simulated, &mut differences);
        differences
    }

    fn compare(&self, path: &mut Vec<Step>, recorded: &Value, simulated: &Value, differences: &mut Vec<String>) {
        if recorded == simulated || (is_empty(recorded) && (is_empty(simulated) || self.api_version_lacks(path))) {
            return;
        }
        let is_item = matches!(path.last(), Some(Step::Item(_)));
        let lacks_counterpart = is_item && (recorded.is_null() || simulated.is_null());
        let both =
            |is_kind: fn(&Value) -> bool| [recorded, simulated].iter().all(|side| is_kind(side) || side.is_null());
        if !lacks_counterpart && both(Value::is_object) {
            for (step, recorded, simulated) in pair_fields(recorded, simulated) {
                path.push(step);
                self.compare(path, recorded, simulated, differences);
                path.pop();
            }
        } else if !lacks_counterpart && both(Value::is_array) {
            for (step, recorded, simulated) in pair_items(recorded, simulated) {
                path.push(step);
                self.compare(path, recorded, simulated, differences);
                path.pop();
            }
        } else if !self.are_equivalent(path, recorded, simulated) && self.product_reads(path) {
            differences.push(format!("{}: Azure {}, arm-sim {}", show_path(path), brief(recorded), brief(simulated)));
        }
    }

    fn are_equivalent(&self, path: &[Step], recorded: &Value, simulated: &Value) -> bool {
        let field = if let Some(Step::Field(field)) = path.last() { field.as_str() } else { "" };
        if field == "etag" {
            return simulated.is_string();
        }
        let (Some(recorded), Some(simulated)) = (recorded.as_str(), simulated.as_str()) else { return false };
        // Azure makes up the name of a pool's entry for a NIC.
        let is_nic_entry = matches!(path, [.., Step::Item(key), _] if key.starts_with("nic "));
        if is_nic_entry || (CHOSEN_BY_AZURE.contains(&field) && !self.known_values.contains(simulated)) {
            return true;
        }
        // The client compares ids, names and regions without case. Enums must be spelt as Azure spells them.
        matches!(field, "id" | "name" | "location") && recorded.eq_ignore_ascii_case(simulated)
    }

    fn api_version_lacks(&self, path: &[Step]) -> bool {
        let Some(Step::Field(field)) = path.last() else { return false };
        let enclosing_array = path.windows(2).rev().find_map(|pair| match pair {
            [Step::Field(array), Step::Item(_)] => Some(array.as_str()),
            _ => None,
        });
        let collection = enclosing_array.unwrap_or(self.collection).to_lowercase();
        NEWER_FIELDS.contains(&(&collection, field)) && !self.shown.0.contains(&(collection, field.to_lowercase()))
    }

    fn product_reads(&self, path: &[Step]) -> bool {
        if let [Step::Field(outer), Step::Field(property), ..] = path
            && outer == "properties"
            && READ_WITHOUT_MODEL.contains(&(self.collection, property))
        {
            return true;
        }
        self.model_reads(path)
    }

    /// A model keeps any value in a field that it does not know, and refuses a value of the wrong type in a field that it
    /// reads. So no list of the fields has to be kept beside the models.
    fn model_reads(&self, path: &[Step]) -> bool {
        let of_no_field_type = json!([[[true]]]);
        let document = path.iter().rev().fold(of_no_field_type, |inner, step| match step {
            Step::Field(field) => json!({field: inner}),
            Step::Item(_) => json!([inner]),
        });
        self.model.round_trip(&document).is_err()
    }
}

/// The models read these alike.
fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_str() == Some("") || value.as_array().is_some_and(Vec::is_empty)
}

fn pair_fields<'a>(recorded: &'a Value, simulated: &'a Value) -> Vec<(Step, &'a Value, &'a Value)> {
    let fields: BTreeSet<_> =
        [recorded, simulated].into_iter().filter_map(Value::as_object).flat_map(|o| o.keys()).collect();
    fields.into_iter().map(|field| (Step::Field(field.clone()), &recorded[field], &simulated[field])).collect()
}

/// The order of Azure's arrays has no meaning, so items are paired by what names them.
fn pair_items<'a>(recorded: &'a Value, simulated: &'a Value) -> Vec<(Step, &'a Value, &'a Value)> {
    let mut pairs: BTreeMap<String, [&Value; 2]> = BTreeMap::new();
    for (side, array) in [recorded, simulated].into_iter().enumerate() {
        for (index, item) in items(array).iter().enumerate() {
            pairs.entry(item_key(index, item).to_lowercase()).or_insert([&Value::Null; 2])[side] = item;
        }
    }
    pairs.into_iter().map(|(key, [recorded, simulated])| (Step::Item(key), recorded, simulated)).collect()
}

fn item_key(index: usize, item: &Value) -> String {
    if let Some(nic) = item["properties"]["networkInterfaceIPConfiguration"]["id"].as_str() {
        return format!("nic {nic}");
    }
    if item["lun"].is_number() {
        return item["lun"].to_string();
    }
    let name = [item, &item["name"], &item["id"]].into_iter().map(text).find(|name| !name.is_empty());
    name.map_or_else(|| index.to_string(), str::to_owned)
}

fn show_path(path: &[Step]) -> String {
    let show = |step: &Step| match step {
        Step::Field(field) => format!(".{field}"),
        Step::Item(key) => format!("[{}]", key.split("/providers/").last().unwrap_or_default()),
    };
    path.iter().map(show).collect()
}

fn brief(value: &Value) -> String {
    const MAX_CHARS: usize = 160;
    if value.is_null() { "has none".into() } else { format!("has {:.MAX_CHARS$}", value.to_string()) }
}

/// The path of the first field that `written` lacks or has changed. ARM compares the names of fields without case.
pub(super) fn first_loss(read: &Value, written: &Value) -> Option<String> {
    match (read, written) {
        (Value::Object(read), Value::Object(written)) => {
            let counterpart = |field: &String| written.iter().find(|(held, _)| held.eq_ignore_ascii_case(field));
            let loss = read.iter().find_map(|(field, value)| {
                let below = match written.get(field).or_else(|| Some(counterpart(field)?.1)) {
                    Some(written) => first_loss(value, written)?,
                    None => String::new(),
                };
                Some(format!(".{field}{below}"))
            });
            loss.or_else(|| (written.len() > read.len()).then(String::new))
        }
        (Value::Array(read), Value::Array(written)) if read.len() == written.len() => {
            let mut pairs = read.iter().zip(written).enumerate();
            pairs.find_map(|(index, (read, written))| Some(format!("[{index}]{}", first_loss(read, written)?)))
        }
        _ => (read != written).then(String::new),
    }
}
