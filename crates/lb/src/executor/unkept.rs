//! Notices that Azure does not keep what we write: Azure Policy rewrites tags, and an old API version drops fields.

use std::collections::HashMap;

use crate::{
    Uid,
    actual::Query,
    operation::{Fingerprint, Operation, Requester},
};

/// After this many writes that have changed nothing, Azure's value is accepted until ours changes.
const MAX_WRITES: u32 = 2;

/// A difference that carries no traffic, and for a part of a batch the Service that has it.
type Difference = (Query, Fingerprint, Option<Uid>);

/// How often each difference has been written since it first showed.
#[derive(Debug, Default)]
pub(super) struct Unkept(HashMap<Difference, u32>);

fn differences<'a>(operation: &'a Operation, services: &'a [Requester]) -> impl Iterator<Item = Difference> {
    let of_services = services.iter().filter_map(|service| Some((service.cosmetic?, Some(service.uid.clone()))));
    let all = operation.cosmetic.map(|fingerprint| (fingerprint, None)).into_iter().chain(of_services);
    all.map(|(fingerprint, service)| (operation.resource.clone(), fingerprint, service))
}

impl Unkept {
    /// `services` are those whose parts were written.
    pub(super) fn written(&mut self, operation: &Operation, services: &[Requester]) {
        for difference in differences(operation, services) {
            *self.0.entry(difference).or_default() += 1;
        }
    }

    pub(super) fn was_written_before(&self, operation: &Operation, services: &[Requester]) -> bool {
        differences(operation, services).any(|difference| self.0.contains_key(&difference))
    }

    /// Forgets the differences that no operation has any more. Gives those that have outlasted their writes, each with its
    /// operation. An operation whose resource `is_being_written` was planned before the last write.
    ///
    /// An operation can drop out of a plan that waits for reads, so nothing is forgotten unless the plan `is_complete`.
    pub(super) fn take_hopeless<'a>(
        &mut self,
        operations: impl Iterator<Item = &'a Operation>,
        is_complete: bool,
        is_being_written: impl Fn(&Query) -> bool,
    ) -> Vec<(&'a Operation, Fingerprint)> {
        let mut hopeless = Vec::new();
        if self.0.is_empty() {
            return hopeless;
        }
        let mut before = std::mem::take(&mut self.0);
        for operation in operations {
            for difference in differences(operation, &operation.services) {
                match before.remove(&difference) {
                    Some(MAX_WRITES..) if !is_being_written(&operation.resource) => {
                        hopeless.push((operation, difference.1))
                    }
                    Some(writes) => {
                        self.0.insert(difference, writes);
                    }
                    None => {}
                }
            }
        }
        if !is_complete {
            self.0.extend(before);
        }
        hopeless
    }
}
