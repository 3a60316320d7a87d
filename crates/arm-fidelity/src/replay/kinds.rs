//! The kinds of request that are replayed, and the client's model for the answer to each.

use azure_ccm_arm::{compute, disks, network};
use azure_ccm_arm_sim::{json::items, path::shape};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use url::Url;

use crate::recording::{Exchange, on_simulator};

/// One of the client's models.
#[derive(Clone, Copy)]
pub(super) struct Model(fn(&str) -> serde_json::Result<String>);

impl Model {
    const fn of<T: DeserializeOwned + Serialize>() -> Self {
        Self(|text| serde_json::to_string(&serde_json::from_str::<T>(text)?))
    }

    /// Reads a document into the model, and writes it out again.
    pub(super) fn round_trip(self, document: &Value) -> serde_json::Result<Value> {
        serde_json::from_str(&self.0(&document.to_string())?)
    }
}

const READ: &[&str] = &["GET"];
const READ_AND_WRITE: &[&str] = &["GET", "PUT", "DELETE"];

/// Each shape of path, the methods that are replayed on it, and the model of its documents. A list has the model of its
/// items. The product writes routes and rules only within their parents, but reads them with the same models.
const KINDS: &[(&str, &[&str], Model)] = &[
    ("availabilitysets/*", READ, Model::of::<compute::AvailabilitySet>()),
    ("disks/*", &["GET", "PUT", "PATCH", "DELETE"], Model::of::<disks::Disk>()),
    ("loadbalancers/*", READ_AND_WRITE, Model::of::<network::LoadBalancer>()),
    ("loadbalancers/*/backendaddresspools/*", READ_AND_WRITE, Model::of::<network::Pool>()),
    ("loadbalancers/*/inboundnatrules/*", READ_AND_WRITE, Model::of::<network::Rule>()),
    ("loadbalancers/*/migratetoipbased", &["POST"], Model::of::<Value>()),
    ("networkinterfaces/*", READ_AND_WRITE, Model::of::<network::Interface>()),
    ("networksecuritygroups/*", READ_AND_WRITE, Model::of::<network::SecurityGroup>()),
    ("networksecuritygroups/*/securityrules/*", READ_AND_WRITE, Model::of::<network::SecurityRule>()),
    ("privatelinkservices/*", READ_AND_WRITE, Model::of::<network::PrivateLinkService>()),
    ("publicipaddresses/*", READ_AND_WRITE, Model::of::<network::PublicIp>()),
    ("routetables/*", READ_AND_WRITE, Model::of::<network::RouteTable>()),
    ("routetables/*/routes/*", READ_AND_WRITE, Model::of::<network::Route>()),
    ("virtualmachines/*", &["GET", "PATCH", "DELETE"], Model::of::<compute::VirtualMachine>()),
    ("virtualmachines/*/instanceview", READ, Model::of::<compute::InstanceView>()),
    ("virtualmachinescalesets/*", &["GET", "PUT", "PATCH"], Model::of::<compute::ScaleSet>()),
    ("virtualmachinescalesets/*/delete", &["POST"], Model::of::<Value>()),
    ("virtualmachinescalesets/*/networkinterfaces/*", READ, Model::of::<network::Interface>()),
    ("virtualmachinescalesets/*/publicipaddresses/*", READ, Model::of::<network::PublicIp>()),
    ("virtualmachinescalesets/*/virtualmachines/*", READ_AND_WRITE, Model::of::<compute::VirtualMachine>()),
    ("virtualmachinescalesets/*/virtualmachines/*/instanceview", READ, Model::of::<compute::InstanceView>()),
    ("virtualmachinescalesets/*/virtualmachines/*/networkinterfaces/*", READ, Model::of::<network::Interface>()),
    ("virtualnetworks/*/subnets/*", READ_AND_WRITE, Model::of::<network::Subnet>()),
];

/// The method and the shape of the path.
pub(super) fn describe(exchange: &Exchange) -> String {
    let shape = on_simulator(&exchange.url).map(|url| shape(url.path())).unwrap_or_default();
    format!("{} {}", exchange.method, if shape.is_empty() { "outside a resource provider" } else { &shape })
}

pub(super) fn is_poll(url: &Url) -> bool {
    let shape = shape(url.path());
    shape.starts_with("locations/*/") && shape.contains("operation")
}

pub(super) fn is_list(exchange: &Exchange, url: &Url) -> bool {
    let shape = shape(url.path());
    exchange.method == "GET" && !shape.ends_with('*') && !shape.ends_with("/instanceview")
}

/// Whether the write of a VM or a scale set leaves a data disk's name or tier to Azure. The product only attaches disks.
fn makes_data_disk(properties: &Value) -> bool {
    let of_vm = items(&properties["storageProfile"]["dataDisks"]);
    let of_model = items(&properties["virtualMachineProfile"]["storageProfile"]["dataDisks"]);
    of_vm.iter().any(|disk| disk["managedDisk"]["id"].is_null() && disk["name"].is_null())
        || of_model.iter().any(|disk| disk["managedDisk"]["storageAccountType"].is_null() || disk["caching"].is_null())
}

/// The model for an exchange that is not a poll, or the reason for which the exchange is of no concern.
pub(super) fn model(exchange: &Exchange, url: &Url) -> Result<Model, String> {
    let mut shape = shape(url.path());
    if is_list(exchange, url) {
        shape += "/*";
    }
    let path = url.path().to_lowercase();
    let is_known_provider = ["network", "compute"].iter().any(|name| path.contains(&format!("/microsoft.{name}/")));
    let kind = KINDS.iter().find(|(known, methods, _)| *known == shape && methods.contains(&exchange.method.as_str()));
    let (Some((_, _, model)), true) = (kind, is_known_provider) else {
        return Err(format!("not used: {}", describe(exchange)));
    };
    if exchange.status == 201 && matches!(shape.as_str(), "networkinterfaces/*" | "virtualmachinescalesets/*") {
        return Err(format!("not used: {} that creates the resource", describe(exchange)));
    }
    if makes_data_disk(&exchange.request["properties"]) {
        return Err(format!("not used: {} that has Azure make a data disk", describe(exchange)));
    }
    for (name, value) in url.query_pairs() {
        let is_used = match name.to_lowercase().as_str() {
            "api-version" | "$skiptoken" | "forcedeletion" | "statusonly" => true,
            "$expand" => value.eq_ignore_ascii_case("instanceView"),
            "$filter" => shape == "virtualmachines/*",
            _ => false,
        };
        if !is_used {
            return Err(format!("not used: {} with this {name}", describe(exchange)));
        }
    }
    Ok(*model)
}
