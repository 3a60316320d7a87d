//! A fault that lasts: a lock, a missing role, a policy, a webhook, or a provider that is down.

use azure_ccm_arm_sim::{Call, Fault};
use tokio::time::Instant;

use crate::{
    faults::pick,
    kubernetes::{Kind, Request},
    world::World,
};

/// Each is a part of a [`Call::shape`]. The empty one is a part of all.
const RESOURCE_KINDS: [&str; 12] = [
    "loadbalancers",
    "loadbalancers",
    "backendaddresspools",
    "networksecuritygroups",
    "networksecuritygroups",
    "publicipaddresses",
    "routetables",
    "privatelinkservices",
    "networkinterfaces",
    "virtualmachine",
    "subnets",
    "",
];

/// Every write to one kind of resource meets the same fault.
#[derive(Debug)]
pub(crate) enum Outage {
    Azure { resource_kind: &'static str, includes_reads: bool, fault: Fault },
    Kubernetes { kind: Kind, status: u16 },
}

impl Outage {
    pub(crate) fn fault_of_azure(&self, call: &Call) -> Option<Fault> {
        let Self::Azure { resource_kind, includes_reads, fault } = self else { return None };
        let is_of_kind = call.path.starts_with("/subscriptions/") && call.shape.contains(resource_kind);
        (is_of_kind && (*includes_reads || call.is_write())).then(|| fault.clone())
    }

    /// The status with which the API server refuses this request.
    pub(crate) fn refusal_by_kubernetes(&self, request: &Request) -> Option<u16> {
        let Self::Kubernetes { kind, status } = self else { return None };
        (request.kind == Some(*kind) && request.is_write()).then_some(*status)
    }
}

impl World {
    pub(crate) fn begin_an_outage(&mut self) {
        let resource_kind = pick(&mut self.rng, RESOURCE_KINDS);
        let includes_reads = self.rng.bool();
        let of_writes = |fault| Outage::Azure { resource_kind, includes_reads: false, fault };
        let of_any_calls = |fault| Outage::Azure { resource_kind, includes_reads, fault };
        let rng = &mut self.rng;
        let (name, outage) = match rng.u8(..14) {
            0 => ("a lock", of_writes(Fault::code(409, "ScopeLocked"))),
            1 => ("a policy", of_writes(Fault::code(403, "RequestDisallowedByPolicy"))),
            2 => ("a resource stays busy", of_writes(Fault::code(409, "AnotherOperationInProgress"))),
            3 => ("every ETag is outdated", of_writes(Fault::code(412, "PreconditionFailed"))),
            4 => ("operations fail", of_writes(Fault::FailOperation)),
            5 => ("a missing role", of_any_calls(Fault::code(403, "AuthorizationFailed"))),
            6 => ("tokens are refused", of_any_calls(Fault::code(401, "InvalidAuthenticationToken"))),
            7 => ("429 without Retry-After", of_any_calls(Fault::code(429, "TooManyRequests"))),
            8 => ("5xx", of_any_calls(Fault::code(pick(rng, [500, 503]), "InternalServerError"))),
            9 => ("connections are reset", of_any_calls(Fault::Reset)),
            10 => ("answers are lost", of_any_calls(Fault::LoseAnswer)),
            _ => {
                let kind = pick(rng, [Kind::Nodes, Kind::Services]);
                ("Kubernetes refuses writes", Outage::Kubernetes { kind, status: pick(rng, [403, 409, 422, 500]) })
            }
        };
        self.record_fault(&format!("outage: {name}"));
        tracing::info!("PHASE {outage:?}");
        self.outage = Some(outage);
        self.checks.history.delayed_since = Some(Instant::now());
    }

    pub(crate) fn end_the_outage(&mut self) {
        tracing::info!("PHASE the outage is over");
        self.outage = None;
    }
}
