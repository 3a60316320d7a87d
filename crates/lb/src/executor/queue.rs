//! The reads and writes that are in flight. Each resource has one at a time.

use std::{collections::HashMap, sync::Arc};

use azure_ccm_arm::{Cause, Error};
use tokio::{task::JoinSet, time::Instant};

use super::azure::{Reading, Written};
use crate::{
    Uid,
    actual::Query,
    operation::{Operation, Requester},
    settings::LbId,
};

#[derive(Debug, Default)]
pub(super) struct Queue {
    reads: HashMap<Query, RunningRead>,
    writes: HashMap<Query, RunningWrite>,
    tasks: JoinSet<(Query, Outcome)>,
}

#[derive(Debug)]
pub(super) struct RunningRead {
    pub(super) waiters: Vec<Uid>,
    pub(super) began: Instant,
}

#[derive(Debug)]
pub(super) struct RunningWrite {
    pub(super) operation: Arc<Operation>,
    /// Of a batch, those whose parts are in this write.
    pub(super) services: Vec<Requester>,
    /// The write is made to find out whose part was refused.
    pub(super) is_bisecting: bool,
    pub(super) cause: Cause,
    pub(super) began: Instant,
}

#[derive(Debug)]
enum Outcome {
    Read(Result<Reading, Error>),
    Write(Result<Written, Error>),
}

#[derive(Debug)]
pub(super) enum Finished {
    Read(Query, RunningRead, Result<Reading, Error>),
    Write(RunningWrite, Result<Written, Error>),
}

impl RunningWrite {
    pub(super) fn uids(&self) -> Vec<Uid> {
        self.services.iter().map(|service| service.uid.clone()).collect()
    }
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.reads.len() + self.writes.len()
    }

    pub(super) fn read_count(&self) -> usize {
        self.reads.len()
    }

    pub(super) fn is_busy(&self, resource: &Query) -> bool {
        self.reads.contains_key(resource) || self.writes.contains_key(resource)
    }

    pub(super) fn writes(&self) -> impl Iterator<Item = &RunningWrite> {
        self.writes.values()
    }

    /// Whether a write runs during which Azure refuses to write this load balancer.
    pub(super) fn is_blocked(&self, lb: LbId) -> bool {
        self.writes().any(|write| write.operation.blocks == Some(lb))
    }

    pub(super) fn start_read(
        &mut self,
        query: Query,
        waiters: Vec<Uid>,
        read: impl Future<Output = Result<Reading, Error>> + Send + 'static,
    ) {
        self.reads.insert(query.clone(), RunningRead { waiters, began: Instant::now() });
        let read = Box::pin(read);
        self.tasks.spawn(async move { (query, Outcome::Read(read.await)) });
    }

    pub(super) fn start_write(
        &mut self,
        running: RunningWrite,
        write: impl Future<Output = Result<Written, Error>> + Send + 'static,
    ) {
        let resource = running.operation.resource.clone();
        self.writes.insert(resource.clone(), running);
        let write = Box::pin(write);
        self.tasks.spawn(async move { (resource, Outcome::Write(write.await)) });
    }

    /// Waits for a read or a write to end. It loses nothing if it is cancelled, and gives `None` at once if none runs.
    pub(super) async fn next(&mut self) -> Option<Finished> {
        let (resource, outcome) = match self.tasks.join_next().await? {
            Ok(ended) => ended,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // Only the runtime's shutdown cancels a task.
            Err(_) => return None,
        };
        Some(match outcome {
            Outcome::Read(reading) => Finished::Read(resource.clone(), self.reads.remove(&resource)?, reading),
            Outcome::Write(written) => Finished::Write(self.writes.remove(&resource)?, written),
        })
    }
}
