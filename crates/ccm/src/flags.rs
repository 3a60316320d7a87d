//! The command line.

use std::time::Duration;

use azure_ccm_component::{
    clients::KubeFlags,
    flags::{Inert, period},
    lease::LeaseFlags,
    logs::LogFlags,
    serving::ServingFlags,
};
use azure_ccm_imds::Endpoint;
use azure_ccm_routes::{Cidrs, ipam::MaskSizes};
use clap::{Parser, ValueEnum, builder::NonEmptyStringValueParser};

use crate::autoscaler::AutoscalerFlags;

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

/// A cloud controller manager for Kubernetes on Azure
#[derive(Clone, Debug, Parser)]
#[command(name = "cloud-controller-manager", version, after_help = crate::cli::SUMMARY)]
pub(crate) struct Flags {
    /// The cloud config, in JSON or YAML
    #[arg(long, default_value = "", hide_default_value = true, value_name = "FILE", help_heading = "Cloud config")]
    pub(crate) cloud_config: String,
    /// Follow changes of the config. A bad one leaves the old in force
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
    /// Any name will do
    #[arg(long, default_value = "azure", value_parser = NonEmptyStringValueParser::new(), value_name = "NAME", help_heading = "Cloud config")]
    cloud_provider: String,
    /// The instance metadata service, for managed identity and useInstanceMetadata
    #[arg(long, default_value = Endpoint::AZURE, value_name = "URL", help_heading = "Cloud config")]
    pub(crate) instance_metadata_endpoint: Endpoint,

    /// The root of the names and ownership tags of Azure resources
    #[arg(long, default_value = "kubernetes", value_parser = NonEmptyStringValueParser::new(), value_name = "NAME", help_heading = "Controllers")]
    pub(crate) cluster_name: String,
    /// Which to run: *, NAME or -NAME of cloud-node, cloud-node-lifecycle, service, route and node-ipam
    #[arg(long, default_value = "*", value_delimiter = ',', value_parser = choice, value_name = "LIST", help_heading = "Controllers")]
    controllers: Vec<Choice>,
    /// Run beside another controller manager: log and count each write, send none, and take no Lease
    #[arg(long, help_heading = "Controllers")]
    pub(crate) dry_run: bool,
    /// Have each controller write as its own ServiceAccount in kube-system
    #[arg(long, help_heading = "Controllers")]
    pub(crate) use_service_account_credentials: bool,
    /// A label selector for the Nodes to initialise, look after and put in pools
    #[arg(long, default_value = "", hide_default_value = true, value_name = "SELECTOR", help_heading = "Controllers")]
    pub(crate) node_filter_requirements: String,
    /// The first interval between questions about a NotReady Node. It doubles, up to a minute
    #[arg(long, default_value = "5s", value_parser = period, value_name = "DURATION", help_heading = "Controllers")]
    pub(crate) node_monitor_period: Duration,
    /// How often the addresses of the Nodes that this process initialised are refreshed
    #[arg(long, default_value = "5m", value_parser = period, value_name = "DURATION", help_heading = "Controllers")]
    pub(crate) node_status_update_frequency: Duration,

    /// The range of pod addresses, or one of each family
    #[arg(long, default_value = "", hide_default_value = true, value_name = "CIDRS", help_heading = "Pod networking")]
    cluster_cidr: String,
    /// Keep the route table in step with the Nodes' pod ranges
    #[arg(long, default_value = "true", help_heading = "Pod networking")]
    configure_cloud_routes: bool,
    /// The longest wait before a failed write of routes is tried again
    #[arg(long, default_value = "10s", value_parser = period, value_name = "DURATION", help_heading = "Pod networking")]
    pub(crate) route_reconciliation_period: Duration,
    /// Give each Node a pod range
    #[arg(long, help_heading = "Pod networking")]
    allocate_node_cidrs: bool,
    /// Whether the size of a Node's range comes from the flags, or from the tags of its set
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Controller {
    Node,
    Lifecycle,
    Service,
    Route,
    Ipam,
}

/// Whether to run one controller, or with `None` those that are not named.
#[derive(Clone, Copy, Debug)]
struct Choice(Option<Controller>, bool);

fn choice(text: &str) -> Result<Choice, &'static str> {
    let (name, on) = text.trim().strip_prefix('-').map_or((text.trim(), true), |name| (name, false));
    let controller = match name {
        "*" if on => return Ok(Choice(None, true)),
        "" => return Ok(Choice(None, false)),
        "cloud-node" | "cloud-node-controller" => Controller::Node,
        "cloud-node-lifecycle" | "cloud-node-lifecycle-controller" => Controller::Lifecycle,
        "service" | "service-lb-controller" => Controller::Service,
        "route" | "node-route-controller" => Controller::Route,
        "node-ipam" => Controller::Ipam,
        _ => return Err("expected *, or one of cloud-node, cloud-node-lifecycle, service, route and node-ipam"),
    };
    Ok(Choice(Some(controller), on))
}

impl Flags {
    /// Each range that Nodes get theirs from, with the prefix length of theirs, if the flags fix that.
    pub(crate) fn node_ranges(&self) -> Vec<(ipnet::IpNet, u8)> {
        let is_fixed = self.runs(Controller::Ipam) && self.cidr_allocator_type == AllocatorType::Range;
        let mask = |range: &ipnet::IpNet| {
            if range.addr().is_ipv4() { self.node_cidr_mask_size_ipv4 } else { self.node_cidr_mask_size_ipv6 }
        };
        self.cluster_ranges()
            .ranges()
            .iter()
            .filter(|_| is_fixed)
            .filter_map(|range| Some((*range, mask(range).try_into().ok()?)))
            .collect()
    }

    pub(crate) fn runs(&self, controller: Controller) -> bool {
        let named = self.controllers.iter().find(|choice| choice.0 == Some(controller));
        let chosen = named
            .map_or_else(|| self.controllers.iter().any(|choice| choice.0.is_none() && choice.1), |choice| choice.1);
        chosen
            && match controller {
                Controller::Route => self.configure_cloud_routes,
                Controller::Ipam => self.allocate_node_cidrs,
                _ => true,
            }
    }

    /// Empty if the flag is wrong, which [`Flags::problems`] reports where it matters.
    pub(crate) fn cluster_ranges(&self) -> Cidrs {
        self.cluster_cidr.parse().unwrap_or_default()
    }

    pub(crate) fn service_ranges(&self) -> Cidrs {
        self.service_cluster_ip_range.parse().unwrap_or_default()
    }

    pub(crate) fn mask_sizes(&self) -> MaskSizes {
        let (default, or) = (MaskSizes::default(), |given, default| if given == 0 { default } else { given });
        MaskSizes {
            ipv4: or(self.node_cidr_mask_size_ipv4, default.ipv4),
            ipv6: or(self.node_cidr_mask_size_ipv6, default.ipv6),
        }
    }

    /// What is wrong with the flags taken together.
    pub(crate) fn problems(&self) -> Vec<String> {
        let mut problems = self.lease.problems();
        problems.extend(self.autoscaler.listener().err());
        if self.cloud_config.is_empty() && (!self.enable_dynamic_reloading || self.cloud_config_secret_name.is_empty())
        {
            problems.push("--cloud-config is required, unless --enable-dynamic-reloading and --cloud-config-secret-name are given".into());
        }
        let allocates = self.runs(Controller::Ipam);
        if allocates || self.runs(Controller::Route) {
            match self.cluster_cidr.parse::<Cidrs>() {
                Err(error) => problems.push(format!("--cluster-cidr: {error}")),
                Ok(ranges) if ranges.ranges().is_empty() => {
                    problems.push("--cluster-cidr is required, unless --configure-cloud-routes and --allocate-node-cidrs are both false".into());
                }
                Ok(_) => {}
            }
        }
        if allocates && let Err(error) = self.service_cluster_ip_range.parse::<Cidrs>() {
            problems.push(format!("--service-cluster-ip-range: {error}"));
        }
        if allocates
            && self.cidr_allocator_type == AllocatorType::Range
            && let Err(error) = self.mask_sizes().check(&self.cluster_ranges())
        {
            problems
                .push(format!("--node-cidr-mask-size-ipv{}: {error}", if error.pool.addr().is_ipv4() { 4 } else { 6 }));
        }
        problems
    }

    /// The body of `/configz`.
    pub(crate) fn configz(&self) -> serde_json::Value {
        let all = [Controller::Node, Controller::Lifecycle, Controller::Service, Controller::Route, Controller::Ipam];
        let running: Vec<_> = all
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
