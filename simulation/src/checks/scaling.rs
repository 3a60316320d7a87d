//! Scale sets change size only as cluster-autoscaler asks, and it is told the truth about them.

use super::require;
use crate::{
    actors::{NODE_GROUPS, Power},
    world::{SET_NAMES, World},
};

impl World {
    /// Takes in the VMs that a write has made or deleted.
    pub(super) fn check_scale_sets(&mut self, write: &str) {
        for group in 0..NODE_GROUPS {
            let ids = self.azure.vms_of(&self.sets[group]);
            for index in 0..self.machines.len() {
                let machine = &self.machines[index];
                if machine.set == Some(group) && machine.power != Power::Gone && !ids.contains(&machine.vm.id) {
                    let is_asked = self.autoscaler.deletions.contains(&machine.vm.id);
                    let verdict = require!(is_asked, "{write} deletes {}", machine.vm.node_name);
                    self.check("no VM is deleted unasked", verdict);
                    self.remove_vm(index);
                }
            }
            let is_new = |id: &&String| self.machines.iter().all(|machine| machine.vm.id != **id);
            let new: Vec<_> = ids.iter().filter(is_new).filter_map(|id| self.azure.vm(id)).collect();
            if new.is_empty() {
                continue;
            }
            for vm in new {
                self.add_new_vm(vm, Some(group));
            }
            let staying = self.machines.iter().filter(|machine| machine.set == Some(group) && machine.exists());
            let size = staying.filter(|machine| !self.autoscaler.deletions.contains(&machine.vm.id)).count();
            let asked = self.autoscaler.max_sizes[group];
            self.check(
                "no set grows beyond what was asked",
                require!(size <= asked, "{write} makes {size} of {asked}"),
            );
        }
    }

    pub(super) fn autoscaler_is_settled(&self) -> Result<(), String> {
        if !self.layout.has_autoscaler {
            return Ok(());
        }
        require!(self.autoscaler.leaving.is_empty(), "the autoscaler is removing {:?}", self.autoscaler.leaving)?;
        for (group, name) in SET_NAMES.iter().enumerate().take(NODE_GROUPS) {
            let size = self.azure.vms_of(&self.sets[group]).len();
            let target = self.target_size(group);
            require!(target == Some(size), "{name} has {size} VMs, and the target size {target:?}")?;
        }
        Ok(())
    }
}
