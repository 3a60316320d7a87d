//! Starts the reads that are due.

use std::{collections::BTreeMap, sync::Arc};

use azure_ccm_arm::{Call, Priority};

use super::{
    Engine, Failures, absence,
    azure::{MAX_QUEUE_WAIT, ReadOptions},
    backoff::{Scope, Task},
};
use crate::{Uid, actual::Query, planner::Plan};

const MAX_RUNNING_READS: usize = 100;

impl Engine {
    pub(super) fn start_reads(&mut self, plan: &Plan, failures: &mut Failures) {
        for (query, waiters) in self.due_reads(plan) {
            let attempts = self.backoff.want(&Task::Read(query.clone()), &Scope::Task);
            if let Some(failure) = attempts.and_then(|attempts| attempts.failure()) {
                failures.add(&waiters, failure);
            }
            let is_waiting = attempts.is_some_and(|attempts| attempts.is_waiting());
            if !is_waiting && !self.queue.is_busy(&query) && self.queue.read_count() < MAX_RUNNING_READS {
                self.start_read(query, waiters);
            }
        }
    }

    /// What the plan lacks, what is stale, and what Services wait on. Each comes with the Services that wait for it.
    fn due_reads(&mut self, plan: &Plan) -> BTreeMap<Query, Vec<Uid>> {
        let mut due = BTreeMap::<Query, Vec<Uid>>::new();
        for (query, waiters) in &plan.reads {
            if self.absence.earliest_read(query).is_none_or(|time| self.timers.is_due_for_work(time)) {
                due.insert(query.clone(), waiters.clone());
            }
        }
        let writes = self.planner.inputs().writes;
        for (query, time) in self.refresher.stale() {
            if self.timers.is_due(time) {
                due.entry(query.clone()).or_default().extend_from_slice(writes.services_of(query));
            }
        }
        for (uid, query) in self.planner.rechecks() {
            let Some(since) = self.changes.requested_at(uid) else { continue };
            if self.timers.is_due(self.refresher.recheck_at(query, since)) {
                due.entry(query.clone()).or_default().push(uid.clone());
            }
        }
        due
    }

    fn start_read(&mut self, query: Query, waiters: Vec<Uid>) {
        let is_list = matches!(query, Query::PublicIps(_) | Query::PrivateLinks(_) | Query::OtherLoadBalancers);
        let priority = if is_list && waiters.is_empty() { Priority::Background } else { Priority::Normal };
        let call = Call::new(priority).max_queue_wait(MAX_QUEUE_WAIT);
        let read = self.azure.clone().read(query.clone(), self.read_options(&query), call);
        self.refresher.began_reading(&query);
        self.queue.start_read(query, waiters, read);
    }

    pub(super) fn read_options(&self, query: &Query) -> ReadOptions {
        let inputs = self.planner.inputs();
        let azure = inputs.azure;
        let is_expected = absence::is_known(&inputs, query) || self.past_writes.may_exist(query);
        let on_404 = self.absence.on_404(&inputs, query, is_expected);
        let mut options = ReadOptions { is_expected, on_404, ..ReadOptions::default() };
        if matches!(query, Query::PoolReferences(_) | Query::VmAddresses | Query::MemberVms(_)) {
            let of_nodes = inputs.nodes.members().filter_map(|node| node.machine.found()?.vm().group());
            options.vm_groups = of_nodes.chain([inputs.settings.vm_group.clone()]).collect();
            let of_all_nodes = inputs.nodes.all().filter_map(|node| node.machine.found()?.vm().group());
            options.other_groups = of_all_nodes.chain(self.pools.named_groups().cloned()).collect();
        }
        match query {
            Query::PoolReferences(pool) => options.lists_instances = self.pools.may_have_hidden_instances(pool),
            Query::MemberVms(lb) => options.load_balancer = Some(Arc::clone(azure.load_balancer(*lb).document())),
            _ => {}
        }
        options
    }
}
