//! Sends one write, and waits for its operation.
//!
//! A PUT that creates a resource has no precondition: whether Network honours `If-None-Match` is not known, and upstream never
//! sends it. The planner asks for one only when the resource is known to be absent, or could only be what the PUT makes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use azure_ccm_arm::{
    Call, Error, Missing, Name, Operation, Precondition, Resource, ResourceId,
    network::{LoadBalancer, LoadBalancerProperties, Pool, PrivateLinkService, PublicIp, SecurityGroup, Subnet},
};
use futures::future::try_join_all;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Azure, Reading};
use crate::{actual::Presence, operation::Request};

/// A write whose answer was lost may still be on its way, and is given this long before its resource is read.
const SETTLING: Duration = Duration::from_secs(1);
const MIGRATION_POLL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_MIGRATION: Duration = Duration::from_mins(10);
/// How often a load balancer is written while only its NIC members keep changing its ETag.
const MAX_ATTEMPTS: u32 = 4;

/// A write that Azure has carried out.
#[derive(Debug)]
pub(in crate::executor) enum Written {
    /// The resource has yet to be read.
    Unread,
    Read(Reading),
    /// The resource is gone. If only a 404 has shown that so far, this has the operation, which says it for certain.
    Deleted(Option<Box<Operation>>),
    /// Nothing was sent, since the resource is not as the write was planned from.
    Outdated,
}

#[derive(Debug, Default)]
pub(in crate::executor) struct WriteOptions {
    /// The same write has seemed to succeed before. Only its operation can say why it changes nothing.
    pub(in crate::executor) polls_operation: bool,
    /// We deleted this load balancer ourselves, and lists may go on showing it for a while.
    pub(in crate::executor) was_deleted: bool,
    /// An earlier process may have made this load balancer, too lately for the lists to show it.
    pub(in crate::executor) may_be_unlisted: bool,
    /// The resource as it was read, so that the audit log can name the fields that change.
    pub(in crate::executor) public_ip: Option<Arc<PublicIp>>,
    pub(in crate::executor) nsg: Option<Arc<SecurityGroup>>,
}

impl Azure {
    pub(in crate::executor) async fn write(
        self,
        request: Request,
        options: WriteOptions,
        call: Call,
    ) -> Result<Written, Error> {
        let outcome = self.send(request, &options, &call).await;
        if matches!(outcome, Err(Error::UnknownOutcome(_))) {
            sleep(SETTLING).await;
        }
        outcome
    }

    async fn send(&self, request: Request, options: &WriteOptions, call: &Call) -> Result<Written, Error> {
        match request {
            Request::PutPublicIp(body) => {
                let operation = self.put(options.public_ip.as_deref(), &body, call).await?;
                finish(operation, &body.id, options, |read| Reading::PublicIp(Presence::Present(read))).await
            }
            Request::PutNsg(body) => {
                let operation = self.put(options.nsg.as_deref(), &body, call).await?;
                finish(operation, &body.id, options, |read| Reading::Nsg(Some(read))).await
            }
            Request::PutPrivateLink(body) => {
                let operation = self.put(None, &body, call).await?;
                finish(operation, &body.id, options, |read| Reading::PrivateLink(Presence::Present(read))).await
            }
            Request::PutLoadBalancer { body, base: Some(base) } => {
                self.update_load_balancer(body, base, options, call).await
            }
            Request::PutLoadBalancer { body, base: None } => self.create_load_balancer(&body, options, call).await,
            Request::PutPool { id, body, precondition, .. } => {
                self.client.put(&id, &*body, precondition, call).await?.finish_by_reading::<Pool>().await?;
                Ok(Written::Unread)
            }
            Request::PutSubnet { id, body } => {
                self.client.put(&id, &*body, body.unchanged(), call).await?.finish_by_reading::<Subnet>().await?;
                Ok(Written::Unread)
            }
            Request::MigratePool { load_balancer, pool } => self.migrate(&load_balancer, &pool, call).await,
            Request::DeletePublicIp(released) => self.delete(released.document(), call).await,
            Request::DeleteLoadBalancer(document) => self.delete(&document, call).await,
            Request::DeletePrivateLink(link) => self.delete_private_link(&link, call).await,
        }
    }

    async fn put<P>(&self, before: Option<&Resource<P>>, body: &Resource<P>, call: &Call) -> Result<Operation, Error>
    where
        Resource<P>: Serialize,
    {
        match before {
            Some(before) => self.client.replace(&body.id, before, body, body.unchanged(), call).await,
            None => self.client.put(&body.id, body, body.unchanged(), call).await,
        }
    }

    /// The PUT would replace a load balancer that exists after all, with all that its owner has on it. Two 404s have said that
    /// there is none; a third just now, and the list of its group, have to agree. While that list may lag, so do its subnets.
    async fn create_load_balancer(
        &self,
        body: &LoadBalancer,
        options: &WriteOptions,
        call: &Call,
    ) -> Result<Written, Error> {
        let id = &body.id;
        let unlisted = async { if options.was_deleted { Ok(()) } else { self.require_unlisted(id, call).await } };
        let frontends = body.properties.frontends.iter().filter(|_| options.may_be_unlisted && !options.was_deleted);
        let subnets: BTreeSet<_> =
            frontends.filter_map(|frontend| Some(&frontend.properties.subnet.as_ref()?.id)).collect();
        let unused = try_join_all(subnets.into_iter().map(|subnet| self.require_not_in_subnet(id, subnet, call)));
        let (presence, unlisted, unused) =
            tokio::join!(self.resource::<LoadBalancerProperties>(id, false, call), unlisted, unused);
        if presence?.document().is_some() {
            return Ok(Written::Outdated);
        }
        unlisted?;
        unused?;
        finish(self.put(None, body, call).await?, id, options, load_balancer_reading).await
    }

    /// Each NIC that joins or leaves a pool changes the load balancer's ETag, also when a scale set adds it. So our own joins
    /// are paused, and the write takes the newest ETag as long as nothing but the members has changed.
    async fn update_load_balancer(
        &self,
        mut body: Arc<LoadBalancer>,
        base: Arc<LoadBalancer>,
        options: &WriteOptions,
        call: &Call,
    ) -> Result<Written, Error> {
        let id = &base.id;
        let has_nics = base.properties.pools.iter().any(|pool| !pool.properties.ip_configurations.is_empty());
        if !self.settings.has_nic_based_pools() && !has_nics {
            return finish(self.put(Some(&base), &body, call).await?, id, options, load_balancer_reading).await;
        }
        let _pause = self.pace.pause().await;
        let base = without_members(&base);
        let mut attempts = 0;
        loop {
            let presence = self.resource::<LoadBalancerProperties>(id, false, call).await?;
            let Some(now) = presence.document().filter(|now| without_members(now) == base) else {
                return Ok(Written::Outdated);
            };
            Arc::make_mut(&mut body).set_etag(now.etag.as_ref());
            attempts += 1;
            match self.put(Some(&base), &body, call).await {
                Err(Error::Changed(_)) if attempts < MAX_ATTEMPTS => {}
                sent => return finish(sent?, id, options, load_balancer_reading).await,
            }
        }
    }

    async fn delete<P>(&self, document: &Resource<P>, call: &Call) -> Result<Written, Error> {
        let operation = match self.client.delete(&document.id, document.unchanged(), call).await {
            Err(error) if error.missing() == Some(Missing::Resource) => return Ok(Written::Unread),
            sent => sent?,
        };
        if operation.seems_deleted().await {
            return Ok(Written::Deleted(Some(Box::new(operation))));
        }
        operation.finish().await.map(|()| Written::Deleted(None))
    }

    /// Deleting a connection changes the private link service, which has to be read again before it goes itself.
    async fn delete_private_link(&self, link: &PrivateLinkService, call: &Call) -> Result<Written, Error> {
        let connections: Vec<_> =
            link.properties.connections.iter().filter(|connection| connection.id.is_within(&link.id)).collect();
        if connections.is_empty() {
            return self.delete(link, call).await;
        }
        for connection in connections {
            match self.client.delete(&connection.id, Precondition::None, call).await {
                Err(error) if error.missing() == Some(Missing::Resource) => {}
                sent => sent?.finish().await?,
            }
        }
        Ok(Written::Unread)
    }

    /// The action answers at once, and the pool changes afterwards.
    async fn migrate(&self, load_balancer: &ResourceId, pool: &Name, call: &Call) -> Result<Written, Error> {
        let action = load_balancer.join("migrateToIpBased");
        self.client.post(action, &json!({"pools": [pool]}), call).await?.finish().await?;
        let id = load_balancer.child("backendAddressPools", pool);
        let deadline = Instant::now() + MAX_MIGRATION;
        while !self.client.get::<Pool>(&id, call).await?.properties.ip_configurations.is_empty() {
            if Instant::now() > deadline {
                return Err(Error::UnknownOutcome(
                    format!("{id} still has NICs ten minutes into its migration").into(),
                ));
            }
            sleep(MIGRATION_POLL_INTERVAL).await;
        }
        Ok(Written::Unread)
    }
}

async fn finish<P>(
    operation: Operation,
    id: &ResourceId,
    options: &WriteOptions,
    reading: impl FnOnce(Arc<Resource<P>>) -> Reading,
) -> Result<Written, Error>
where
    Resource<P>: DeserializeOwned,
{
    if options.polls_operation {
        return operation.finish().await.map(|()| Written::Unread);
    }
    Ok(match operation.finish_by_reading::<Resource<P>>().await? {
        Some(read) if read.id == *id => Written::Read(reading(Arc::new(read))),
        _ => Written::Unread,
    })
}

fn load_balancer_reading(read: Arc<LoadBalancer>) -> Reading {
    Reading::LoadBalancer(Presence::Present(read))
}

/// A load balancer without all that a NIC's joining or leaving changes.
fn without_members(document: &LoadBalancer) -> LoadBalancer {
    let mut document = document.clone();
    document.set_etag(None);
    document.properties.provisioning_state = Default::default();
    for pool in &mut document.properties.pools {
        pool.omit_nic_members();
        pool.properties.provisioning_state = Default::default();
    }
    document
}
