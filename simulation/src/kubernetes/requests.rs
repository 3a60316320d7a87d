//! Requests, with the preconditions and the validation that the controllers rely on or can run into.

use std::time::Duration;

use azure_ccm_arm_sim::json::{items, merge, text};
use http::Method;
use serde_json::{Value, json};

use super::{Kind, Store, name};

const REMOVED_FINALIZERS: &str = "$deleteFromPrimitiveList/finalizers";

pub(crate) struct Request {
    pub(crate) method: Method,
    /// `None` for events, which are not kept.
    pub(crate) kind: Option<Kind>,
    pub(crate) name: String,
    /// The one object that a list or a watch is for.
    pub(crate) selected_name: Option<String>,
    /// The version that a watch starts after.
    pub(crate) watch: Option<u64>,
    /// When the server is to end a watch.
    pub(crate) timeout: Option<Duration>,
    /// A list with `limit=1` only asks for the current version. Any other list comes whole.
    limit: Option<usize>,
    is_strategic: bool,
    pub(crate) body: Value,
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) body: Value,
}

/// An object before and after a write; null where there was none.
pub(crate) struct Written {
    pub(crate) kind: Kind,
    pub(crate) before: Value,
    pub(crate) after: Value,
}

impl Request {
    pub(crate) fn new(head: &http::request::Parts, body: &[u8]) -> Self {
        let kinds = [
            ("nodes", Kind::Nodes),
            ("services", Kind::Services),
            ("endpointslices", Kind::EndpointSlices),
            ("leases", Kind::Leases),
            ("secrets", Kind::Secrets),
        ];
        let mut segments = head.uri.path().split('/');
        let kind = segments.find_map(|segment| Some(kinds.iter().find(|(plural, _)| *plural == segment)?.1));
        let query = || url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let parameter = |wanted: &str| query().find(|(name, _)| name == wanted).map(|(_, value)| value);
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        Self {
            method: head.method.clone(),
            kind,
            name: segments.next().unwrap_or_else(|| name(&body)).into(),
            selected_name: parameter("fieldSelector")
                .and_then(|text| Some(text.strip_prefix("metadata.name=")?.into())),
            watch: parameter("watch").and_then(|_| parameter("resourceVersion")?.parse().ok()),
            timeout: parameter("timeoutSeconds").and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs),
            limit: parameter("limit").and_then(|limit| limit.parse().ok()),
            is_strategic: head
                .headers
                .get("content-type")
                .is_some_and(|kind| kind.as_bytes().starts_with(b"application/strategic")),
            body,
        }
    }

    pub(crate) fn is_write(&self) -> bool {
        self.method != Method::GET
    }
}

impl Reply {
    pub(crate) fn refusal(status: u16) -> Self {
        let reason = match status {
            404 => "NotFound",
            409 => "Conflict",
            410 => "Expired",
            422 => "Invalid",
            _ => "InternalError",
        };
        Self {
            status,
            body: json!({"kind": "Status", "status": "Failure", "code": status, "reason": reason, "message": reason}),
        }
    }

    fn ok(body: Value) -> Self {
        Self { status: 200, body }
    }
}

impl Store {
    pub(crate) fn serve(&mut self, request: &Request) -> (Reply, Option<Written>) {
        let Some(kind) = request.kind else { return (Reply::ok(json!({"metadata": {}, "involvedObject": {}})), None) };
        if request.name.is_empty() {
            let is_selected = |object: &&Value| request.selected_name.as_ref().is_none_or(|only| only == name(object));
            let items: Value = self
                .all(kind)
                .filter(is_selected)
                .take(if request.limit == Some(1) { 1 } else { usize::MAX })
                .cloned()
                .collect();
            return (
                Reply::ok(json!({"metadata": {"resourceVersion": self.version().to_string()}, "items": items})),
                None,
            );
        }
        let before = self.get(kind, &request.name).cloned().unwrap_or_default();
        if let Err(status) = self.apply(kind, request, &before) {
            return (Reply::refusal(status), None);
        }
        if !request.is_write() {
            return (Reply::ok(before), None);
        }
        let after = self.get(kind, &request.name).cloned().unwrap_or_default();
        (Reply::ok(if after.is_null() { &before } else { &after }.clone()), Some(Written { kind, before, after }))
    }

    fn apply(&mut self, kind: Kind, request: &Request, before: &Value) -> Result<(), u16> {
        let preconditions = &request.body[if request.method == Method::DELETE { "preconditions" } else { "metadata" }];
        let differs = |key: &str| preconditions[key].is_string() && preconditions[key] != before["metadata"][key];
        match request.method {
            Method::POST if before.is_null() => self.create(kind, request.body.clone()),
            _ if before.is_null() => return Err(404),
            _ if request.method == Method::POST || differs("uid") || differs("resourceVersion") => return Err(409),
            Method::DELETE => self.delete(kind, &request.name),
            Method::PUT => self.edit(kind, &request.name, |object| object["spec"] = request.body["spec"].clone()),
            Method::PATCH => {
                let mut after = before.clone();
                merge(
                    &mut after,
                    &if request.is_strategic { as_merge_patch(&request.body, before) } else { request.body.clone() },
                );
                if !is_valid(before, &after) || (kind == Kind::Services && !has_valid_conditions(&after)) {
                    return Err(422);
                }
                self.edit(kind, &request.name, |object| *object = after);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The merge patch that does what a strategic one would. Finalizers merge by value, and conditions by type. Addresses
/// are only ever replaced.
fn as_merge_patch(strategic: &Value, before: &Value) -> Value {
    let mut patch = strategic.clone();
    let added = items(&strategic["metadata"]["finalizers"]);
    let removed = items(&strategic["metadata"][REMOVED_FINALIZERS]);
    if !added.is_empty() || !removed.is_empty() {
        let is_untouched = |finalizer: &&Value| !removed.contains(finalizer) && !added.contains(finalizer);
        let kept = items(&before["metadata"]["finalizers"]).iter().filter(is_untouched);
        patch["metadata"]["finalizers"] = kept.chain(added).cloned().collect();
        patch["metadata"][REMOVED_FINALIZERS] = Value::Null;
    }
    if let Some(given) = strategic["status"]["conditions"].as_array() {
        let is_untouched = |old: &&Value| given.iter().all(|new| new["type"] != old["type"]);
        let kept = items(&before["status"]["conditions"]).iter().filter(is_untouched);
        let set = given.iter().filter(|new| new["$patch"] != "delete");
        patch["status"]["conditions"] = kept.chain(set).cloned().collect();
    }
    if let Some(given) = strategic["status"]["addresses"].as_array() {
        patch["status"]["addresses"] = given.iter().filter(|new| new["$patch"] != "replace").cloned().collect();
    }
    patch
}

/// The API server requires more of a Service's conditions than of a Node's.
fn has_valid_conditions(service: &Value) -> bool {
    items(&service["status"]["conditions"]).iter().all(|condition| {
        let reason = text(&condition["reason"]);
        ["True", "False", "Unknown"].contains(&text(&condition["status"]))
            && condition["lastTransitionTime"].is_string()
            && reason.starts_with(|first: char| first.is_ascii_alphabetic())
            && reason.chars().all(|character| character.is_ascii_alphanumeric() || "_,:".contains(character))
    })
}

fn is_valid(before: &Value, after: &Value) -> bool {
    let stays = |key: &str| before["spec"][key].is_null() || before["spec"][key] == after["spec"][key];
    let finalizers = |object: &Value| items(&object["metadata"]["finalizers"]).len();
    let has_ingress = !items(&after["status"]["loadBalancer"]["ingress"]).is_empty();
    stays("providerID")
        && stays("podCIDRs")
        && (before["metadata"]["deletionTimestamp"].is_null() || finalizers(after) <= finalizers(before))
        && (!has_ingress || text(&after["spec"]["type"]) == "LoadBalancer")
}
