//! The instance metadata service, as one VM sees it.

use bytes::Bytes;
use http::{Request, Response};
use serde_json::{Value, json};

use crate::{
    Call, Fault, Sim, State, Vm,
    answer::Answer,
    json::{items, lower_id, text},
};

impl Sim {
    /// Answers at once as one VM's metadata service, for a caller that opens no socket.
    pub fn answer_metadata_now(&self, vm: &Vm, request: &Request<Bytes>) -> Response<Bytes> {
        self.state.lock().answer_metadata(vm, request).into_response()
    }
}

impl State {
    /// An injector sees these calls with the policy `Metadata`, and may answer with [`Fault::Raw`].
    pub(crate) fn answer_metadata(&mut self, vm: &Vm, request: &Request<Bytes>) -> Answer {
        let mut call = Call::new(request);
        call.policy = "Metadata";
        if !call.header("metadata").is_some_and(|value| value.eq_ignore_ascii_case("true"))
            || !call.query.contains_key("api-version")
        {
            return Answer::json(400, &json!({"error": "Bad request. A required header or parameter is missing."}));
        }
        if let Some(Fault::Raw(status, _, body)) = self.faults.injected(&call) {
            return Answer { status, headers: Vec::new(), body };
        }
        match (call.path.as_str(), self.store.get(&vm.id)) {
            ("/metadata/instance", Some(document)) => Answer::json(200, &self.describe(vm, document)),
            ("/metadata/scheduledevents", _) => self.answer_scheduled_events(&call),
            ("/metadata/identity/oauth2/token", _) => self.answer_identity(request, &call),
            _ => Answer::json(404, &json!({"error": "Not found."})),
        }
    }

    fn describe(&self, vm: &Vm, document: &Value) -> Value {
        let nic = self.store.get(&vm.nic).unwrap_or(&Value::Null);
        let family = |version: &str| {
            let configurations =
                items(&nic["properties"]["ipConfigurations"]).iter().map(|configuration| &configuration["properties"]);
            let addresses = configurations.filter(|found| found["privateIPAddressVersion"] == version).map(|found| {
                let public = self
                    .store
                    .get(&lower_id(&found["publicIPAddress"]))
                    .map_or("", |ip| text(&ip["properties"]["ipAddress"]));
                json!({"privateIpAddress": found["privateIPAddress"], "publicIpAddress": public})
            });
            json!({"ipAddress": addresses.collect::<Vec<_>>()})
        };
        let tags = document["tags"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| json!({"name": name, "value": value}));
        json!({
            "compute": {
                "name": document["name"],
                "resourceId": vm.id,
                "subscriptionId": vm.id.split('/').nth(2),
                "resourceGroupName": vm.id.split('/').nth(4),
                "location": document["location"],
                "zone": text(&document["zones"][0]),
                "vmSize": document["properties"]["hardwareProfile"]["vmSize"],
                "platformFaultDomain": "1",
                "platformSubFaultDomain": "",
                "osProfile": document["properties"]["osProfile"],
                "tagsList": tags.collect::<Vec<_>>(),
            },
            "network": {"interface": [{"ipv4": family("IPv4"), "ipv6": family("IPv6")}]},
        })
    }
}
