//! Deployments whose template adds VMs to the availability set of an agent pool.

use http::Method;
use serde_json::json;

use crate::{
    Call, GROUP, SUBSCRIPTION, Sim, State, Vm,
    answer::{Answer, Outcome, require},
    json::text,
};

impl Sim {
    /// Makes an availability set whose VMs are tagged as the agent pool of its name, and the deployment `cluster` whose
    /// template adds to such pools.
    pub fn add_agent_pool(&self, name: &str, count: usize) -> Vec<Vm> {
        let set = self.add_availability_set(name);
        self.edit(&set, |set| set["tags"] = json!({"poolName": name}));
        let deployment = format!(
            "/subscriptions/{SUBSCRIPTION}/resourceGroups/{GROUP}/providers/Microsoft.Resources/deployments/cluster"
        );
        let (collection, _) = set.rsplit_once('/').unwrap_or_default();
        self.put(&deployment, json!({"properties": {"template": {"availabilitySets": collection}}}));
        self.grow(&set, count)
    }
}

impl State {
    pub(crate) fn export_template(&self, call: &Call) -> Answer {
        let template = self.store.get(&call.top_level_id()).map(|deployment| &deployment["properties"]["template"]);
        Answer::json(200, &json!({"template": template}))
    }

    pub(crate) fn write_deployment(&mut self, call: &Call) -> Outcome<()> {
        if call.method == Method::DELETE {
            self.store.remove(&call.path);
            return Ok(());
        }
        let properties = &call.body["properties"];
        let is_incremental = properties["mode"] == "Incremental";
        require(is_incremental, "InvalidDeployment", "a deployment that would delete what it does not name")?;
        let parameters = &properties["parameters"];
        let number = |name: String| parameters[name]["value"].as_u64().unwrap_or_default() as u32;
        let names = parameters.as_object().into_iter().flat_map(|parameters| parameters.keys());
        for pool in names.filter_map(|name| name.strip_suffix("Offset")) {
            let set = format!("{}/{pool}", text(&properties["template"]["availabilitySets"]));
            let offset = number(format!("{pool}Offset"));
            self.compute.next_instance.insert(set.to_lowercase(), offset);
            for _ in offset..number(format!("{pool}Count")) {
                self.add_member(&set);
            }
        }
        let timestamp = format!("2025-01-01T00:00:00.{:09}Z", self.store.next_number());
        self.store.put(&call.path, json!({"properties": {"timestamp": timestamp}}), "Running");
        Ok(())
    }
}
