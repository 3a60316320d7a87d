//! Writes of a whole load balancer.

use serde_json::{Value, json};

use super::{
    BACKEND_ADDRESSES, POOLS,
    backend_pool::{ip_members, is_nic_member},
    frontend::FRONTENDS,
    load_balancer_rules,
};
use crate::{
    ParentPut, State,
    answer::{Outcome, require},
    json::{child, children, children_mut, lower_id, remove_field, set_default, text},
    path::is_network,
};

impl State {
    pub(super) fn put_load_balancer(&mut self, id: &str, old: &Value, mut new: Value) -> Outcome<()> {
        set_default(&mut new, "sku", json!({"name": "Basic"}));
        let keeps_sku =
            old["sku"].is_null() || text(&old["sku"]["name"]).eq_ignore_ascii_case(text(&new["sku"]["name"]));
        require(keeps_sku, "SkuCannotBeChangedOnUpdate", id)?;
        let mut without_nic_lists = Vec::new();
        for pool in children_mut(&mut new, POOLS) {
            let name = text(&pool["name"]).to_owned();
            let pool_id = format!("{id}/{POOLS}/{name}");
            if !children(pool, BACKEND_ADDRESSES).iter().any(is_nic_member) {
                without_nic_lists.push(pool_id.to_lowercase());
            }
            match self.knobs.parent_put {
                ParentPut::Applies => self.accept_sent_members(&pool_id, pool)?,
                ParentPut::Ignores => {
                    let kept = child(old, POOLS, &name).map(ip_members).unwrap_or_default();
                    pool["properties"][BACKEND_ADDRESSES] = kept.into();
                }
                ParentPut::Clears => pool["properties"][BACKEND_ADDRESSES] = json!([]),
            }
            remove_field(&mut pool["properties"], "backendIPConfigurations");
        }
        self.replace(id, old, new)?;
        if !self.knobs.keeps_omitted_nic_members {
            for pool in without_nic_lists {
                self.remove_from_pool(&pool, &["networkInterfaces"]);
            }
        }
        Ok(())
    }

    pub(super) fn accept_load_balancer(&mut self, id: &str, old: &Value, new: &mut Value) -> Outcome<()> {
        let loses_last_frontend = !children(old, FRONTENDS).is_empty() && children(new, FRONTENDS).is_empty();
        require(!loses_last_frontend, "DeletingAllIpConfigsInLoadbalancerNotSupported", id)?;
        for pool in removed(old, new, POOLS) {
            let is_unused = self.users_of_pool(&lower_id(pool)).is_empty();
            require(is_unused, "LoadBalancerInUseByVirtualMachineScaleSet", text(&pool["id"]))?;
        }
        self.check_private_links_stay(old, new)?;
        self.accept_frontends(id, old, new)?;
        load_balancer_rules::check(id, new)?;
        self.move_public_ips(id, FRONTENDS, old, new);
        Ok(())
    }

    /// Readies a load balancer for deletion. Scale sets prevent the deletion; ordinary NICs just leave their pools.
    pub(super) fn release_load_balancer(&mut self, id: &str, old: &Value) -> Outcome<()> {
        for pool in children(old, POOLS) {
            let users = self.users_of_pool(&lower_id(pool));
            let scale_set = users.iter().find(|user| !is_network(user));
            let subject = scale_set.map(|set| format!("{} in use by {set}", text(&pool["id"]))).unwrap_or_default();
            require(scale_set.is_none(), "LoadBalancerInUseByVirtualMachineScaleSet", &subject)?;
        }
        self.check_private_links_stay(old, &Value::Null)?;
        for pool in children(old, POOLS) {
            self.remove_from_pool(&lower_id(pool), &["networkInterfaces"]);
        }
        self.move_public_ips(id, FRONTENDS, old, &Value::Null);
        Ok(())
    }

    fn check_private_links_stay(&self, old: &Value, new: &Value) -> Outcome<()> {
        for frontend in removed(old, new, FRONTENDS) {
            let code = "CannotDeleteLoadBalancerWithPrivateLinkService";
            require(!self.has_private_link_service(frontend), code, text(&frontend["id"]))?;
        }
        Ok(())
    }

    /// Whether a write, which has been applied, concerns no VM and no virtual network. The recordings show such a PUT
    /// answered as `Succeeded`.
    pub(super) fn needs_no_programming(&self, id: &str, old: &Value) -> bool {
        let Some(new) = self.store.get(id).map(|stored| self.show(stored, false)) else { return false };
        let has_members = children(&new, POOLS).iter().any(|pool| !children(pool, BACKEND_ADDRESSES).is_empty());
        let is_internal = children(&new, FRONTENDS).iter().any(|frontend| frontend["properties"]["subnet"].is_object());
        !has_members && !is_internal && removed(old, &new, POOLS).next().is_none()
    }
}

/// The children in `collection` that `old` has and `new` lacks.
fn removed<'a>(old: &'a Value, new: &'a Value, collection: &'a str) -> impl Iterator<Item = &'a Value> {
    children(old, collection).iter().filter(move |before| child(new, collection, text(&before["name"])).is_none())
}
