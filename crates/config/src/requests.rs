//! How much is asked of Azure: caches, retries and rate limits.

use std::time::Duration;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

section! {
    /// How long answers are reused.
    pub struct Caches {
        /// Availability set and standalone VMs.
        "vmCacheTTLInSeconds" => vm: Duration = seconds(60),
        /// The list of scale sets.
        "vmssCacheTTLInSeconds" => vmss: Duration = seconds(600),
        /// Instances of Uniform scale sets.
        "vmssVirtualMachinesCacheTTLInSeconds" => vmss_vms: Duration = seconds(600),
        /// Flexible scale sets.
        "vmssFlexCacheTTLInSeconds" => vmss_flex: Duration = seconds(600),
        /// VMs of Flexible scale sets.
        "vmssFlexVMCacheTTLInSeconds" => vmss_flex_vms: Duration = seconds(600),
        /// Availability sets.
        "availabilitySetsCacheTTLInSeconds" => availability_sets: Duration = seconds(600),
        /// Which kind each VM outside Uniform scale sets is.
        "nonVmssUniformNodesCacheTTLInSeconds" => non_uniform_nodes: Duration = seconds(900),
        /// Load balancers.
        "loadBalancerCacheTTLInSeconds" => load_balancer: Duration = seconds(120),
        /// The network security group.
        "nsgCacheTTLInSeconds" => security_group: Duration = seconds(120),
        /// Public IPs.
        "publicIPCacheTTLInSeconds" => public_ip: Duration = seconds(120),
        /// The route table.
        "routeTableCacheTTLInSeconds" => route_table: Duration = seconds(120),
        /// Private link services.
        "plsCacheTTLInSeconds" => private_link_service: Duration = seconds(120),
        /// Turns off the caches of Azure's answers.
        "disableAPICallCache" => disabled: bool,
    }
}

section! {
    /// How failed calls are repeated.
    pub struct Backoff {
        /// Apply the four numbers below. Transient faults are retried either way.
        "cloudProviderBackoff" => enabled: bool,
        /// Retries of one call.
        "cloudProviderBackoffRetries" => retries: u32 = 6,
        /// The first delay.
        "cloudProviderBackoffDuration" => duration: Duration = seconds(5),
        /// The factor by which the delay grows.
        "cloudProviderBackoffExponent" => exponent: f64 = 1.5,
        /// The share of a delay that is added at random.
        "cloudProviderBackoffJitter" => jitter: f64 = 1.0,
        /// Poll long operations no more often than every 5 s, whatever `Retry-After` says.
        "enableMinimumRetryAfter" => minimum_retry_after: bool,
    }
}

section! {
    /// Rate limits as they were written. [`Config::ceiling`](crate::Config::ceiling) says what they come to.
    pub struct RateLimit {
        /// Apply the rates below to each kind of resource, on top of the budget.
        "cloudProviderRateLimit" => enabled: Option<bool>,
        /// Reads per second.
        "cloudProviderRateLimitQPS" => qps: Option<f64>,
        /// Reads in a burst. Defaults to one second's worth.
        "cloudProviderRateLimitBucket" => bucket: Option<u32>,
        /// Writes per second.
        "cloudProviderRateLimitQPSWrite" => qps_write: Option<f64>,
        /// Writes in a burst. Defaults to one second's worth.
        "cloudProviderRateLimitBucketWrite" => bucket_write: Option<u32>,
    }
}

/// A token bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// Requests per second; more than zero.
    pub per_second: f64,
    /// Requests in a burst; at least one.
    pub burst: u32,
}

/// The limits on calls about one kind of resource.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ceiling {
    /// The limit on reads.
    pub read: Option<Rate>,
    /// The limit on writes.
    pub write: Option<Rate>,
}

impl RateLimit {
    pub(crate) fn ceiling(&self, client: Option<&Self>) -> Ceiling {
        let client = client.unwrap_or(self);
        if !client.enabled.or(self.enabled).unwrap_or(false) {
            return Ceiling::default();
        }
        let rate = |qps: Option<f64>, bucket: Option<u32>| {
            qps.map(|per_second| Rate { per_second, burst: bucket.unwrap_or(per_second.ceil() as u32) })
        };
        Ceiling {
            read: rate(client.qps.or(self.qps), client.bucket.or(self.bucket)),
            write: rate(client.qps_write.or(self.qps_write), client.bucket_write.or(self.bucket_write)),
        }
    }
}

section! {
    /// Overrides of [`RateLimit`] for single kinds of resource. What one leaves out is inherited.
    pub struct ClientRateLimits {
        /// Availability sets.
        "availabilitySetRateLimit" => availability_set: Option<RateLimit>,
        /// Managed disks.
        "diskRateLimit" => disk: Option<RateLimit>,
        /// Network interfaces.
        "interfaceRateLimit" => interface: Option<RateLimit>,
        /// Load balancers.
        "loadBalancerRateLimit" => load_balancer: Option<RateLimit>,
        /// Private link services.
        "privateLinkServiceRateLimit" => private_link_service: Option<RateLimit>,
        /// Public IPs.
        "publicIPAddressRateLimit" => public_ip_address: Option<RateLimit>,
        /// The route table.
        "routeTableRateLimit" => route_table: Option<RateLimit>,
        /// The network security group.
        "securityGroupRateLimit" => security_group: Option<RateLimit>,
        /// Subnets.
        "subnetsRateLimit" => subnets: Option<RateLimit>,
        /// VMs.
        "virtualMachineRateLimit" => virtual_machine: Option<RateLimit>,
        /// Scale sets and their instances.
        "virtualMachineScaleSetRateLimit" => virtual_machine_scale_set: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "containerServiceRateLimit" => container_service: Option<RateLimit>,
        /// Deployments.
        "deploymentRateLimit" => deployment: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "ipGroupRateLimit" => ip_group: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "natGatewayRateLimit" => nat_gateway: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "privateDNSRateLimit" => private_dns: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "privateEndpointRateLimit" => private_endpoint: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "serviceGatewayRateLimit" => service_gateway: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "snapshotRateLimit" => snapshot: Option<RateLimit>,
        /// File shares.
        "storageAccountRateLimit" => storage_account: Option<RateLimit>,
        /// For other programs that read this file. No effect.
        "virtualNetworkRateLimit" => virtual_network: Option<RateLimit>,
    }
}
