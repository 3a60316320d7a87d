//! What the controllers share. A reload of the config makes a new context.

use std::sync::Arc;

use azure_ccm_arm::{Budget, Client, GroupId};
use azure_ccm_component::{clients::Clients, events::Recorder, health::Health, node::NodeView};
use azure_ccm_config::Config;
use azure_ccm_node_identity::{self as identity, Unidentified};
use azure_ccm_vmset::{Detail, ProviderId, Read, Registry};

use crate::{flags::Flags, source::Setup};

pub(crate) struct Context {
    pub(crate) flags: Arc<Flags>,
    pub(crate) config: Config,
    pub(crate) clients: Clients,
    pub(crate) health: Health,
    pub(crate) azure: Client,
    pub(crate) budget: Budget,
    pub(crate) machines: Machines,
}

impl Context {
    pub(crate) fn new(flags: Arc<Flags>, clients: Clients, health: Health, setup: &Setup) -> Self {
        let config = setup.config.clone();
        let azure = Client::new(setup.settings.clone());
        let inventory = azure_ccm_connect::inventory(&config, azure.clone());
        // A further kind of VM goes at the head of this list.
        let kinds = azure_ccm_connect::built_in_kinds(&config, &inventory);
        let machines =
            Machines { registry: Registry::new(inventory, kinds), own_group: azure_ccm_connect::own_group(&config) };
        Self { flags, config, clients, health, azure, budget: setup.settings.budget.clone(), machines }
    }

    /// A recorder that writes as the ServiceAccount `account`, and names `source` in its events.
    ///
    /// Events have a rate limit of their own, so that they never delay the work that they report.
    pub(crate) fn recorder(&self, account: &'static str, source: &'static str) -> Recorder {
        Recorder::new(self.clients.controller(account), source)
    }
}

/// Finds the VMs of Nodes.
#[derive(Clone)]
pub(crate) struct Machines {
    pub(crate) registry: Registry,
    pub(crate) own_group: GroupId,
}

impl Machines {
    /// The provider ID of each Node's VM. Also prefetches the lists that will answer questions of this `detail`.
    pub(crate) async fn identify(
        &self,
        nodes: &[&NodeView],
        detail: Detail,
        read: Read,
    ) -> Vec<Result<ProviderId, Unidentified>> {
        let ids = identity::identify(&self.registry, &self.own_group, nodes, read).await;
        self.registry.prefetch(&ids.iter().flatten().cloned().collect::<Vec<_>>(), detail, read).await;
        ids
    }
}
