//! Serves cluster-autoscaler, for as long as this process leads.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use azure_ccm_autoscaler::{Autoscaler, Discovery, Listener, NodesSpec, Settings, TagSpec, TlsFiles};
use azure_ccm_component::{flags::given, node::NodeView, watch::Index};
use azure_ccm_vmset::ProviderId;

use crate::{context::Context, nodes::Departures};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster-autoscaler")]
pub(crate) struct AutoscalerFlags {
    /// Serve cluster-autoscaler's externalgrpc provider here. Off loopback it needs the three files below
    #[arg(long, default_value = "", hide_default_value = true, value_name = "HOST:PORT")]
    autoscaler_address: String,
    /// A scale set or agent pool, with its limits. It may be repeated
    #[arg(long, value_name = "MIN:MAX:NAME")]
    autoscaler_nodes: Vec<NodesSpec>,
    /// The tags of scale sets that are node groups. It may be repeated, and a set must match all
    #[arg(long, value_name = "label:KEY=VALUE,…")]
    autoscaler_node_group_auto_discovery: Vec<TagSpec>,
    /// The serving certificate, which is read again when it changes
    #[arg(long, value_name = "FILE", requires_all = ["autoscaler_tls_private_key_file", "autoscaler_client_ca_file"])]
    autoscaler_tls_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "autoscaler_tls_cert_file")]
    autoscaler_tls_private_key_file: Option<PathBuf>,
    /// The CAs of client certificates. Whoever holds one of their certificates can delete VMs
    #[arg(long, value_name = "FILE", requires = "autoscaler_tls_cert_file")]
    autoscaler_client_ca_file: Option<PathBuf>,
}

impl AutoscalerFlags {
    pub(crate) fn turn_off(&mut self) {
        (self.autoscaler_address, self.autoscaler_nodes, self.autoscaler_node_group_auto_discovery) =
            Default::default();
    }

    /// `None` if it is off.
    pub(crate) fn listener(&self) -> Result<Option<Listener>, String> {
        let has_groups = self.autoscaler_nodes.len() + self.autoscaler_node_group_auto_discovery.len() > 0;
        let address = match given(&self.autoscaler_address) {
            Some(address) if has_groups => address,
            None if !has_groups => return Ok(None),
            _ => return Err(
                "--autoscaler-address goes together with --autoscaler-nodes or --autoscaler-node-group-auto-discovery"
                    .into(),
            ),
        };
        let files = || {
            let [certificate, key, client_ca] = [
                &self.autoscaler_tls_cert_file,
                &self.autoscaler_tls_private_key_file,
                &self.autoscaler_client_ca_file,
            ]
            .map(Clone::clone);
            Some(TlsFiles { certificate: certificate?, key: key?, client_ca: client_ca? })
        };
        Listener::new(address, files()).map(Some).map_err(|error| format!("--autoscaler-address: {error}"))
    }
}

struct Nodes {
    index: Index<NodeView>,
    departures: Departures,
}

impl azure_ccm_autoscaler::Nodes for Nodes {
    fn provider_ids(&self) -> HashMap<ProviderId, Arc<str>> {
        self.index
            .all()
            .iter()
            .filter_map(|node| node.provider_id.clone())
            .filter_map(|text| Some((text.parse().ok()?, text)))
            .collect()
    }

    fn expect_deletion(&self, machines: &[ProviderId]) {
        let is_going = |node: &Arc<NodeView>| {
            node.provider_id.as_ref().and_then(|text| text.parse().ok()).is_some_and(|id| machines.contains(&id))
        };
        if !machines.is_empty() {
            self.index.all().into_iter().filter(is_going).for_each(|node| self.departures.expect(&node));
        }
    }
}

pub(crate) async fn run(context: Arc<Context>, listener: Listener, index: Index<NodeView>, departures: Departures) {
    // An instance that seems to have no Node is deleted in the end, so the Nodes have to be known first.
    drop(index.subscribe().await);
    let (flags, config) = (&context.flags.autoscaler, &context.config);
    let discovery = Discovery::new(flags.autoscaler_nodes.clone(), flags.autoscaler_node_group_auto_discovery.clone());
    let mut settings = Settings::new(context.machines.own_group.clone(), discovery);
    settings.members_ttl = config.caches.vmss_vms;
    (settings.force_delete, settings.fast_delete) = (config.autoscaler.force_delete, config.autoscaler.fast_delete);
    let autoscaler =
        Autoscaler::new(settings, context.machines.registry.clone(), Arc::new(Nodes { index, departures }));
    tokio::join!(autoscaler.watch(), listener.serve(&autoscaler));
}
