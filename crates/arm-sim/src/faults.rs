//! Ways for a test to make Azure misbehave.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{Call, Sim, State, json::lower_id};

/// A way to spoil a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fault {
    /// Answer with this status, code and message, and do nothing.
    Refuse(u16, &'static str, String),
    /// Answer with this status, headers and body, and do nothing.
    Raw(u16, Vec<(&'static str, String)>, String),
    /// Do nothing, and drop the connection.
    Reset,
    /// Carry the call out, and drop the connection.
    LoseAnswer,
    /// Wait this long, then carry the call out.
    Delay(Duration),
    /// Accept a write, and have its operation fail and leave the resource `Failed`.
    FailOperation,
    /// Accept a write, and have its operation run for this long.
    SlowOperation(Duration),
}

impl Fault {
    /// A refusal without a message.
    pub fn code(status: u16, code: &'static str) -> Self {
        Self::Refuse(status, code, String::new())
    }
}

/// The connection was dropped without an answer.
#[derive(Debug, thiserror::Error)]
#[error("connection reset")]
pub struct ConnectionLost;

type Injector = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

#[derive(Default)]
pub(crate) struct Faults {
    injector: Option<Injector>,
    /// What every write of a resource meets, by the resource's id in lower case.
    on_update: HashMap<String, Fault>,
    vms_missing_until: Option<Instant>,
}

impl Faults {
    pub(crate) fn injected(&mut self, call: &Call) -> Option<Fault> {
        self.injector.as_mut().and_then(|injector| injector(call))
    }

    pub(crate) fn are_vms_missing(&self) -> bool {
        self.vms_missing_until.is_some_and(|until| Instant::now() < until)
    }
}

impl Sim {
    /// Has `injector` see each call to a subscription, and maybe spoil the call. `injector` must not call this `Sim`.
    pub fn inject(&self, injector: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        self.state.lock().faults.injector = Some(Box::new(injector));
    }

    /// Removes the injector of [`Sim::inject`].
    pub fn heal(&self) {
        self.state.lock().faults.injector = None;
    }

    /// Has the operation of each later write of a resource run for `time`, as when a VM's agent does not answer. For a
    /// VM, that covers the writes of its NICs.
    pub fn hang_updates(&self, id: &str, time: Duration) {
        self.state.lock().faults.on_update.insert(id.to_lowercase(), Fault::SlowOperation(time));
    }

    /// Refuses each later write of a resource. For a VM, that covers the writes of its NICs.
    pub fn refuse_updates(&self, id: &str, status: u16, code: &'static str) {
        let refusal = Fault::Refuse(status, code, format!("{id} cannot be updated."));
        self.state.lock().faults.on_update.insert(id.to_lowercase(), refusal);
    }

    /// Undoes [`Sim::hang_updates`] and [`Sim::refuse_updates`], and ends the operations that hang.
    pub fn restore_updates(&self, id: &str) {
        let mut state = self.state.lock();
        state.faults.on_update.remove(&id.to_lowercase());
        state.finish_operations_on(id);
        for nic in state.nics_of(id) {
            state.finish_operations_on(&nic);
        }
    }

    /// For `time`, every GET of a VM or an instance gets 404 and their lists are empty, although the VMs exist.
    pub fn lose_vms_for(&self, time: Duration) {
        self.state.lock().faults.vms_missing_until = Some(Instant::now() + time);
    }

    /// Leaves a resource out of lists, as a lagging index or missing rights do.
    pub fn hide_from_lists(&self, id: &str, hidden: bool) {
        self.state.lock().store.hide(id, hidden);
    }
}

impl State {
    /// The fault that [`Sim::hang_updates`] or [`Sim::refuse_updates`] has set for this call.
    pub(crate) fn update_fault(&self, call: &Call) -> Option<Fault> {
        if !call.is_write() || self.faults.on_update.is_empty() {
            return None;
        }
        let vm_of_nic = self.store.get(&call.path).map(|nic| lower_id(&nic["properties"]["virtualMachine"]));
        let own = self.faults.on_update.get(&call.path.to_lowercase());
        own.or_else(|| self.faults.on_update.get(&vm_of_nic?)).cloned()
    }
}
