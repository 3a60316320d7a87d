//! Leader election on a Lease, by client-go's rules, so that it is safe beside an upstream replica.
//!
//! Every write carries the resource version that was read. Another holder's Lease runs out by our own monotonic clock,
//! counted from the last change that we saw, so clock skew does not matter.

use std::{sync::LazyLock, time::Duration};

use clap::Args;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use prometheus::GaugeVec;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{
    clients::{describe, status_of},
    clock,
    fence::Fence,
    flags::period,
    metrics,
    process::host_name,
};

static LEADING: LazyLock<GaugeVec> =
    LazyLock::new(|| metrics::gauge("leader_election_master_status", "1 if this process leads, else 0.", &["name"]));

/// How the leader is elected.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Leader election")]
pub struct LeaseFlags {
    /// Run the controllers only while holding the Lease
    #[arg(long, default_value = "true")]
    pub leader_elect: bool,
    /// The kind of lock
    #[arg(long, default_value = "leases", value_parser = ["leases"], value_name = "KIND")]
    leader_elect_resource_lock: String,
    /// The Lease's name
    #[arg(long, default_value = "cloud-controller-manager", value_name = "NAME")]
    leader_elect_resource_name: String,
    /// The Lease's namespace
    #[arg(long, default_value = "kube-system", value_name = "NAME")]
    leader_elect_resource_namespace: String,
    /// How long others wait after the last renewal that they saw
    #[arg(long, default_value = "15s", value_parser = period, value_name = "DURATION")]
    leader_elect_lease_duration: Duration,
    /// How long the leader goes on writing after its last renewal
    #[arg(long, default_value = "10s", value_parser = period, value_name = "DURATION")]
    leader_elect_renew_deadline: Duration,
    /// The time between attempts to take or renew the Lease
    #[arg(long, default_value = "2s", value_parser = period, value_name = "DURATION")]
    leader_elect_retry_period: Duration,
}

impl LeaseFlags {
    /// The Lease's namespace and name.
    pub fn place(&self) -> (&str, &str) {
        (&self.leader_elect_resource_namespace, &self.leader_elect_resource_name)
    }

    /// What is wrong with these flags taken together.
    pub fn problems(&self) -> Vec<String> {
        if !self.leader_elect {
            return Vec::new();
        }
        let rules = [
            (
                self.leader_elect_lease_duration > self.leader_elect_renew_deadline,
                "--leader-elect-lease-duration must exceed --leader-elect-renew-deadline",
            ),
            (
                self.leader_elect_renew_deadline > self.leader_elect_retry_period.mul_f64(1.2),
                "--leader-elect-renew-deadline must exceed 1.2 times --leader-elect-retry-period",
            ),
            (!self.leader_elect_resource_name.is_empty(), "--leader-elect-resource-name must not be empty"),
            (!self.leader_elect_resource_namespace.is_empty(), "--leader-elect-resource-namespace must not be empty"),
        ];
        rules.into_iter().filter(|(holds, _)| !holds).map(|(_, problem)| problem.to_owned()).collect()
    }
}

/// The outcome of one attempt to take or renew the Lease.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Held,
    HeldByAnother,
    /// The API server did not answer, or another write came first.
    Unknown,
}

/// One candidate for the Lease. Each renewal opens the fence until the renew deadline.
pub struct Elector {
    leases: Api<Lease>,
    flags: LeaseFlags,
    identity: String,
    fence: Fence,
    /// The Lease as it last changed, and when we saw that.
    observed: Option<(LeaseSpec, Instant)>,
    /// The answer to our last write of the Lease, unless an attempt has failed since.
    last_written: Option<Lease>,
    may_write_until: Instant,
}

impl Elector {
    /// A candidate that has not yet looked at the Lease.
    pub fn new(client: Client, flags: LeaseFlags, fence: Fence) -> Self {
        LEADING.with_label_values(&[&flags.leader_elect_resource_name]).set(0.0);
        let leases = Api::namespaced(client, &flags.leader_elect_resource_namespace);
        let identity = format!("{}_{}", host_name(), uuid::Uuid::new_v4());
        Self { leases, flags, identity, fence, observed: None, last_written: None, may_write_until: Instant::now() }
    }

    /// Ends once this process leads.
    pub async fn acquire(&mut self) {
        tracing::info!(identity = self.identity, "Waiting for the Lease");
        while self.attempt().await != Attempt::Held {
            sleep(self.flags.leader_elect_retry_period.mul_f64(1.0 + fastrand::f64() / 5.0)).await;
        }
        LEADING.with_label_values(&[&self.flags.leader_elect_resource_name]).set(1.0);
        tracing::info!("Leading");
    }

    /// Renews the Lease, and ends once it is lost.
    pub async fn hold(&mut self) {
        let mut pause = self.time_until_renewal();
        loop {
            let deadline = self.may_write_until;
            let renewal = async {
                sleep(pause).await;
                // After a pause of the whole process, both timers are due at once.
                if Instant::now() >= deadline {
                    return None;
                }
                Some(self.attempt().await)
            };
            pause = match timeout_at(deadline, renewal).await {
                Ok(Some(Attempt::Held)) => self.time_until_renewal(),
                Ok(Some(Attempt::Unknown)) => self.flags.leader_elect_retry_period.min(Duration::from_secs(2)) / 2,
                Ok(Some(Attempt::HeldByAnother) | None) | Err(_) => return self.fence.open_until(Instant::now()),
            };
        }
    }

    /// The period counts from when the last renewal was sent, as the deadline does.
    fn time_until_renewal(&self) -> Duration {
        let time_left = self.may_write_until.saturating_duration_since(Instant::now());
        (time_left + self.flags.leader_elect_retry_period).saturating_sub(self.flags.leader_elect_renew_deadline)
    }

    /// Gives the Lease up if it is ours, so that another need not wait for it to run out. Stop writing first.
    pub async fn release(&self) {
        let name = &self.flags.leader_elect_resource_name;
        let release = || async {
            let mut lease = self.leases.get(name).await?;
            if let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
            {
                spec.holder_identity = Some(String::new());
                spec.lease_duration_seconds = Some(1);
                self.leases.replace(name, &PostParams::default(), &lease).await?;
                tracing::info!("Released the Lease");
            }
            kube::Result::<()>::Ok(())
        };
        // The second try is for a renewal that was still on its way.
        for _ in 0..2 {
            if matches!(timeout(Duration::from_secs(3), release()).await, Ok(Ok(()))) {
                return;
            }
        }
        tracing::warn!("Could not release the Lease; it will run out");
    }

    async fn attempt(&mut self) -> Attempt {
        let began = Instant::now();
        let requests = if self.last_written.is_some() { 1 } else { 2 };
        match timeout(self.flags.leader_elect_renew_deadline / 2 * requests, self.take_or_renew()).await {
            Ok(Ok(true)) => {
                self.may_write_until = began + self.flags.leader_elect_renew_deadline;
                self.fence.open_until(self.may_write_until);
                return Attempt::Held;
            }
            Ok(Ok(false)) => return Attempt::HeldByAnother,
            Ok(Err(error)) if status_of(&error) == Some(409) => {}
            Ok(Err(error)) => tracing::warn!(error = describe(&error), "Cannot take or renew the Lease"),
            Err(_) => tracing::warn!("The API server did not answer about the Lease in time"),
        }
        Attempt::Unknown
    }

    /// Gives whether this process holds the Lease now.
    async fn take_or_renew(&mut self) -> kube::Result<bool> {
        // A renewal takes one request, so that a slow API server does not cost the Lease.
        if let Some(lease) = self.last_written.take() {
            match self.write_unless_held(Some(lease)).await {
                Err(error) if matches!(status_of(&error), Some(404 | 409)) => {}
                outcome => return outcome,
            }
        }
        let found = self.leases.get_opt(&self.flags.leader_elect_resource_name).await?;
        self.write_unless_held(found).await
    }

    /// Writes the Lease on condition that it is still as `found`, unless another process holds it.
    async fn write_unless_held(&mut self, found: Option<Lease>) -> kube::Result<bool> {
        let name = &self.flags.leader_elect_resource_name;
        if let Some(spec) = found.as_ref().map(|lease| lease.spec.clone().unwrap_or_default())
            && self.observed.as_ref().is_none_or(|(seen, _)| *seen != spec)
        {
            self.observed = Some((spec, Instant::now()));
        }
        // If the Lease has been deleted, its last holder may still be writing.
        let (old, changed) = self.observed.clone().unwrap_or((LeaseSpec::default(), Instant::now()));
        let holder = old.holder_identity.as_deref().unwrap_or_default();
        let is_ours = holder == self.identity;
        let our_duration = self.flags.leader_elect_lease_duration;
        let duration = old
            .lease_duration_seconds
            .and_then(|seconds| seconds.try_into().ok())
            .map_or(our_duration, Duration::from_secs);
        if !is_ours && !holder.is_empty() && changed.elapsed() < duration {
            return Ok(false);
        }

        let now = Some(MicroTime(clock::now()));
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(our_duration.as_secs_f64().ceil() as i32),
            acquire_time: if is_ours { old.acquire_time.clone() } else { now.clone() },
            renew_time: now,
            lease_transitions: Some(
                old.lease_transitions.unwrap_or(0).saturating_add((found.is_some() && !is_ours).into()),
            ),
            ..old
        });
        let post = PostParams::default();
        let written = match found {
            Some(lease) => self.leases.replace(name, &post, &Lease { spec, ..lease }).await?,
            None => {
                self.leases
                    .create(
                        &post,
                        &Lease { metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() }, spec },
                    )
                    .await?
            }
        };
        self.last_written = Some(written);
        Ok(true)
    }
}
