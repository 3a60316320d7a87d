//! The flags of the controller manager.

mod autoscaler;
mod controllers;
mod label_selector;

use std::time::Duration;

use azure_ccm_component::{
    clients::KubeFlags,
    flags::{Inert, period},
    lease::LeaseFlags,
    logs::LogFlags,
    node::NodeView,
    serving::ServingFlags,
};
use azure_ccm_imds::Endpoint;
use azure_ccm_routes::{Cidrs, ipam::MaskSizes};
use clap::{Parser, ValueEnum, builder::NonEmptyStringValueParser};
use ipnet::IpNet;

pub(crate) use self::controllers::Controller;
use self::{autoscaler::AutoscalerFlags, controllers::Selection};

/// Upstream's flags that are accepted, and have no effect.
pub(crate) const INERT: &[Inert] = &[
    Inert::Switch("allow-untagged-cloud"),
    Inert::Value("concurrent-node-syncs"),
    Inert::Value("concurrent-service-syncs"),
    Inert::Value("controller-start-interval"),
    Inert::Switch("enable-leader-migration"),
    Inert::Value("external-cloud-volume-plugin"),
    Inert::Value("leader-migration-config"),
    Inert::Value("node-cidr-mask-size"),
    Inert::Value("node-sync-period"),
];

#[derive(Clone, Debug, Parser)]
pub(crate) struct Flags {
    /// The cloud config, in JSON or YAML
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE", help_heading = "Cloud config")]
    pub(crate) cloud_config: String,
    /// Reload the config when it changes. If the new one is invalid, the old one stays in force
    #[arg(long, help_heading = "Cloud config")]
    pub(crate) enable_dynamic_reloading: bool,
    /// The Secret that holds the config, if --cloud-config is empty and reloading is on
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME", help_heading = "Cloud config")]
    pub(crate) cloud_config_secret_name: String,
    /// Its namespace
    #[arg(long, default_value = "kube-system", value_name = "NAME", help_heading = "Cloud config")]
    pub(crate) cloud_config_secret_namespace: String,
    /// The key in it
    #[arg(long, default_value = "cloud-config", value_name = "KEY", help_heading = "Cloud config")]
    pub(crate) cloud_config_key: String,
    /// Accepted with any value
    #[arg(long, default_value = "azure", value_parser = NonEmptyStringValueParser::new(), value_name = "NAME", help_heading = "Cloud config")]
    cloud_provider: String,
    /// The instance metadata service, for managed identity and useInstanceMetadata
    #[arg(long, default_value = Endpoint::AZURE, value_name = "URL", help_heading = "Cloud config")]
    pub(crate) instance_metadata_endpoint: Endpoint,

    /// The cluster's name, used in the names and ownership tags of Azure resources
    #[arg(long, default_value = "kubernetes", value_parser = NonEmptyStringValueParser::new(), value_name = "NAME", help_heading = "Controllers")]
    pub(crate) cluster_name: String,
    /// Which to run: *, NAME or -NAME of cloud-node, cloud-node-lifecycle, service, route and node-ipam
    #[arg(long, default_value = "*", value_delimiter = ',', value_name = "LIST", help_heading = "Controllers")]
    controllers: Vec<Selection>,
    /// Run beside another controller manager: log and count each write, send none, and take no Lease
    #[arg(long, help_heading = "Controllers")]
    pub(crate) dry_run: bool,
    /// Have each controller write as its own ServiceAccount in kube-system
    #[arg(long, help_heading = "Controllers")]
    pub(crate) use_service_account_credentials: bool,
    /// A label selector for the Nodes to initialise, look after and put in pools
    #[arg(long, default_value = "", hide_default_value = true, value_name = "SELECTOR", help_heading = "Controllers")]
    pub(crate) node_filter_requirements: String,
    /// The operating systems whose Nodes have a node manager, such as linux. The cloud-node controller takes all other Nodes
    #[arg(long, value_delimiter = ',', value_parser = ["linux", "windows"], value_name = "LIST", help_heading = "Controllers")]
    node_manager_os: Vec<String>,
    /// Drain Nodes by adminState, as the config's enableAdminStateDrain does. Either one turns that on
    #[arg(long, help_heading = "Controllers")]
    pub(crate) enable_admin_state_drain: bool,
    /// The first interval between checks of a NotReady Node's VM. It doubles, up to a minute
    #[arg(long, default_value = "5s", value_parser = period, value_name = "DURATION", help_heading = "Controllers")]
    pub(crate) node_monitor_period: Duration,
    /// How often the addresses of the Nodes that cloud-node initialised are refreshed
    #[arg(long, default_value = "5m", value_parser = period, value_name = "DURATION", help_heading = "Controllers")]
    pub(crate) node_status_update_frequency: Duration,

    /// The range of pod addresses, or one of each family
    #[arg(long, default_value = "", hide_default_value = true, value_name = "CIDRS", help_heading = "Pod networking")]
    cluster_cidr: String,
    /// Keep the route table in step with the Nodes' pod ranges
    #[arg(long, default_value = "true", help_heading = "Pod networking")]
    configure_cloud_routes: bool,
    /// The longest wait before a failed write of routes is tried again, unless Azure has refused them
    #[arg(long, default_value = "10s", value_parser = period, value_name = "DURATION", help_heading = "Pod networking")]
    pub(crate) route_reconciliation_period: Duration,
    /// Give each Node a pod range
    #[arg(long, help_heading = "Pod networking")]
    allocate_node_cidrs: bool,
    /// RangeAllocator takes the size of a pod CIDR from the flags, and CloudAllocator from the tags of the Node's set
    #[arg(long, value_enum, default_value = "RangeAllocator", value_name = "TYPE", help_heading = "Pod networking")]
    pub(crate) cidr_allocator_type: AllocatorType,
    /// The prefix length of a Node's IPv4 range
    #[arg(long, default_value_t = 24, value_name = "BITS", help_heading = "Pod networking")]
    node_cidr_mask_size_ipv4: i64,
    /// The prefix length of a Node's IPv6 range
    #[arg(long, default_value_t = 64, value_name = "BITS", help_heading = "Pod networking")]
    node_cidr_mask_size_ipv6: i64,
    /// Ranges that no Node is given
    #[arg(long, default_value = "", hide_default_value = true, value_name = "CIDRS", help_heading = "Pod networking")]
    service_cluster_ip_range: String,

    /// The port for health checks and metrics; 0 for none
    #[arg(long, default_value_t = 10258, value_name = "PORT", help_heading = "HTTPS port")]
    pub(crate) secure_port: u16,
    #[command(flatten)]
    pub(crate) serving: ServingFlags,
    #[command(flatten)]
    pub(crate) autoscaler: AutoscalerFlags,
    #[command(flatten)]
    pub(crate) kube: KubeFlags,
    #[command(flatten)]
    pub(crate) lease: LeaseFlags,
    #[command(flatten)]
    pub(crate) logs: LogFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum AllocatorType {
    #[value(name = "RangeAllocator")]
    Range,
    #[value(name = "CloudAllocator")]
    Cloud,
}

impl Flags {
    /// Whether `--node-manager-os` keeps the `cloud-node` controller away from this Node.
    pub(crate) fn leaves_to_node_manager(&self, node: &NodeView) -> bool {
        self.node_manager_os.iter().any(|os| node.operating_system() == Some(os))
    }

    pub(crate) fn runs(&self, controller: Controller) -> bool {
        let is_configured = match controller {
            Controller::Route => self.configure_cloud_routes,
            Controller::Ipam => self.allocate_node_cidrs,
            Controller::Node | Controller::Lifecycle | Controller::Service => true,
        };
        is_configured && controllers::is_selected(&self.controllers, controller)
    }

    /// Each cluster CIDR with the prefix length of a Node's part of it. Empty unless the flags fix that length.
    pub(crate) fn node_ranges(&self) -> Vec<(IpNet, u8)> {
        if !self.runs(Controller::Ipam) || self.cidr_allocator_type != AllocatorType::Range {
            return Vec::new();
        }
        let sizes = self.mask_sizes();
        let with_mask = |range: &IpNet| {
            let size = if range.addr().is_ipv4() { sizes.ipv4 } else { sizes.ipv6 };
            Some((*range, size.try_into().ok()?))
        };
        self.cluster_ranges().ranges().iter().filter_map(with_mask).collect()
    }

    /// Empty if the flag is wrong, which [`Flags::problems`] reports where it matters.
    pub(crate) fn cluster_ranges(&self) -> Cidrs {
        self.cluster_cidr.parse().unwrap_or_default()
    }

    pub(crate) fn service_ranges(&self) -> Cidrs {
        self.service_cluster_ip_range.parse().unwrap_or_default()
    }

    /// As upstream, a size of 0 selects the default.
    pub(crate) fn mask_sizes(&self) -> MaskSizes {
        let mut sizes = MaskSizes::default();
        if self.node_cidr_mask_size_ipv4 != 0 {
            sizes.ipv4 = self.node_cidr_mask_size_ipv4;
        }
        if self.node_cidr_mask_size_ipv6 != 0 {
            sizes.ipv6 = self.node_cidr_mask_size_ipv6;
        }
        sizes
    }

    /// What is wrong with the flags taken together. Each problem begins with a flag's name.
    pub(crate) fn problems(&self) -> Vec<String> {
        let mut problems = self.problems_for_commands();
        problems.extend(self.autoscaler.listener().err());
        problems
    }

    /// The same without the autoscaler's, whose files exist only on the control plane.
    pub(crate) fn problems_for_commands(&self) -> Vec<String> {
        let mut problems = self.lease.problems();
        let reads_secret = self.enable_dynamic_reloading && !self.cloud_config_secret_name.is_empty();
        if self.cloud_config.is_empty() && !reads_secret {
            problems.push(
                "--cloud-config is required, unless --enable-dynamic-reloading and --cloud-config-secret-name are given"
                    .into(),
            );
        }
        let is_selected = |controller| controllers::is_selected(&self.controllers, controller);
        if !Controller::ALL.into_iter().any(is_selected) && !self.autoscaler.is_on() {
            problems.push("--controllers selects no controller; to run all but one, write *,-NAME".into());
        }
        let fits_a_name = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
        if self.runs(Controller::Service) && !self.cluster_name.chars().all(fits_a_name) {
            problems.push("--cluster-name is part of Azure names, which have only letters, digits and . _ -".into());
        }
        if let Err(error) = label_selector::check(&self.node_filter_requirements) {
            problems.push(format!("--node-filter-requirements: {error}"));
        }
        problems.extend(self.pod_network_problems());
        problems
    }

    fn pod_network_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if self.runs(Controller::Ipam) || self.runs(Controller::Route) {
            match self.cluster_cidr.parse::<Cidrs>() {
                Err(error) => problems.push(format!("--cluster-cidr: {error}")),
                Ok(ranges) if ranges.ranges().is_empty() => problems.push(
                    "--cluster-cidr is required, unless --configure-cloud-routes and --allocate-node-cidrs are both false"
                        .into(),
                ),
                Ok(_) => {}
            }
        }
        if !self.runs(Controller::Ipam) {
            return problems;
        }
        if let Err(error) = self.service_cluster_ip_range.parse::<Cidrs>() {
            problems.push(format!("--service-cluster-ip-range: {error}"));
        }
        if self.cidr_allocator_type == AllocatorType::Range
            && let Err(error) = self.mask_sizes().check(&self.cluster_ranges())
        {
            let family = if error.pool.addr().is_ipv4() { "ipv4" } else { "ipv6" };
            problems.push(format!("--node-cidr-mask-size-{family}: {error}"));
        }
        problems
    }

    /// The body of `/configz`.
    pub(crate) fn configz(&self) -> serde_json::Value {
        let running: Vec<_> = Controller::ALL
            .into_iter()
            .filter(|controller| self.runs(*controller))
            .map(|controller| format!("{controller:?}"))
            .collect();
        serde_json::json!({"cloudcontrollermanager.config.k8s.io": {
            "Generic": {"Controllers": running, "LeaderElection": {"LeaderElect": self.lease.leader_elect}},
            "KubeCloudShared": {
                "CloudProvider": {"Name": self.cloud_provider, "CloudConfigFile": self.cloud_config},
                "ClusterName": self.cluster_name,
                "ClusterCIDR": self.cluster_cidr,
                "AllocateNodeCIDRs": self.allocate_node_cidrs,
                "ConfigureCloudRoutes": self.configure_cloud_routes,
                "UseServiceAccountCredentials": self.use_service_account_credentials,
            },
        }})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Flags {
        let arguments = ["program", "--cloud-config=c"].into_iter().chain(line.split_whitespace()).map(Into::into);
        azure_ccm_component::flags::parse(INERT, arguments).unwrap().flags
    }

    #[test]
    fn controllers_are_chosen_as_upstream_chooses_them() {
        let chart = flags(
            "--controllers=*,-cloud-node --concurrent-service-syncs=10 --cluster-cidr= --configure-cloud-routes=false",
        );
        assert!(chart.runs(Controller::Lifecycle) && !chart.runs(Controller::Node) && !chart.runs(Controller::Ipam));
        assert_eq!(chart.problems(), [""; 0]);
        let named = flags("--controllers -route --controllers service-lb-controller");
        assert!(named.runs(Controller::Service) && !named.runs(Controller::Lifecycle));
    }

    #[test]
    fn a_list_that_would_run_nothing_is_refused() {
        for list in ["-route", ""] {
            let problems = flags(&format!("--controllers={list}")).problems();
            assert!(problems[0].starts_with("--controllers selects no controller"), "{problems:?}");
        }
    }

    #[test]
    fn a_cluster_name_with_stray_quotes_is_refused() {
        let problems = flags("--configure-cloud-routes=false --cluster-name=\"prod\"").problems();
        assert!(problems[0].starts_with("--cluster-name"), "{problems:?}");
    }

    #[test]
    fn every_problem_names_its_flag() {
        let wrong = flags(
            "--allocate-node-cidrs --cluster-cidr=10.0.0.0/25 --service-cluster-ip-range=x --leader-elect-renew-deadline=1m",
        );
        let named: Vec<_> =
            wrong.problems().iter().map(|problem| problem.split([' ', ':']).next().unwrap().to_owned()).collect();
        assert_eq!(
            named,
            ["--leader-elect-lease-duration", "--service-cluster-ip-range", "--node-cidr-mask-size-ipv4"]
        );
        assert!(flags("--cluster-cidr=10.0.0.0").problems()[0].starts_with("--cluster-cidr"));
    }
}
