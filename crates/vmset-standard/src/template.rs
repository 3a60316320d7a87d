//! Makes the template of a whole aks-engine cluster fit to be deployed again, for more VMs of one agent pool.
//!
//! An incremental deployment still writes every resource in its template as the template has it.

use serde_json::Value;

/// The template has these without the rules and routes that Services and Nodes have since been given.
const NSG_AND_ROUTE_TABLE: [&str; 2] = ["Microsoft.Network/networkSecurityGroups", "Microsoft.Network/routeTables"];
/// The variables by which other resources depend on those two, and on the load balancer of Services.
const VARIABLES: [&str; 4] = ["nsgID", "routeTableID", "agentLbID", "agentLbName"];
/// Azure refuses to change some of these on a VM that exists, and an upgrade or an operator may have changed the others.
const CONTROL_PLANE_FIELDS: [(&str, &str); 3] =
    [("hardwareProfile", "vmSize"), ("osProfile", "customData"), ("storageProfile", "imageReference")];

/// Takes out whatever a second deployment would undo, or run again.
pub(crate) fn prepare_for_scaling(template: &mut Value) {
    let Some(resources) = template.get_mut("resources").and_then(Value::as_array_mut) else { return };
    resources.retain(|resource| !must_not_be_deployed(resource));
    for resource in resources {
        if let Some(dependencies) = resource.get_mut("dependsOn").and_then(Value::as_array_mut) {
            dependencies.retain(|dependency| !names_a_removed_resource(dependency));
        }
        if is_of_type(resource, "Microsoft.Compute/virtualMachines") && is_of_control_plane(resource) {
            remove_control_plane_fields(resource);
        }
    }
}

fn must_not_be_deployed(resource: &Value) -> bool {
    let is_load_balancer_of_services =
        is_of_type(resource, "Microsoft.Network/loadBalancers") && is_named_by(resource, "agentLbName");
    let sets_up_control_plane =
        is_of_type(resource, "Microsoft.Compute/virtualMachines/extensions") && is_of_control_plane(resource);
    NSG_AND_ROUTE_TABLE.iter().any(|kind| is_of_type(resource, kind))
        || is_load_balancer_of_services
        || sets_up_control_plane
}

fn names_a_removed_resource(dependency: &Value) -> bool {
    let expression = dependency.as_str().unwrap_or_default();
    NSG_AND_ROUTE_TABLE.iter().chain(&VARIABLES).any(|word| expression.contains(word))
}

fn remove_control_plane_fields(vm: &mut Value) {
    for (profile, field) in CONTROL_PLANE_FIELDS {
        if let Some(profile) = vm.pointer_mut(&format!("/properties/{profile}")).and_then(Value::as_object_mut) {
            profile.remove(field);
        }
    }
}

fn is_of_type(resource: &Value, kind: &str) -> bool {
    resource["type"].as_str().is_some_and(|its_kind| its_kind.eq_ignore_ascii_case(kind))
}

fn is_of_control_plane(resource: &Value) -> bool {
    is_named_by(resource, "masterVMNamePrefix")
}

fn is_named_by(resource: &Value, variable: &str) -> bool {
    resource["name"].as_str().is_some_and(|name| name.contains(&format!("variables('{variable}')")))
}
