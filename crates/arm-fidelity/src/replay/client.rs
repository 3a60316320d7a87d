//! Gives the real client a recorded answer, and sees what the client makes of it.

use std::{convert::Infallible, future::ready, sync::Arc};

use anyhow::Result;
use azure_ccm_arm::{
    Call, Client, Cloud, Credential, Endpoints, Error, ManagedIdentity, MetadataSource, Missing, Precondition,
    Priority, ResourceId, Settings, Transport,
};
use azure_ccm_arm_sim::{URL, json::items};
use bytes::Bytes;
use http::{Method, Request, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use url::Url;

use super::{fields, kinds, kinds::Model};
use crate::recording::{Exchange, on_simulator};

/// The code with which a poll fails that comes after the recorded one.
const POLLED_AGAIN: &str = "PolledAgain";

/// What an answer means to a caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Meaning {
    Success,
    OperationRunning,
    OperationFailed,
    Missing(Missing),
    Changed,
    Busy,
    Throttled,
    Forbidden,
    SignInFailed,
    Refused,
    /// A fault of Azure's, which says nothing about the request.
    NoUsableAnswer,
    NotUnderstood,
}

/// The ways in which the model fails to read the answer's documents, or to write them back as they were.
pub(super) fn check_model(exchange: &Exchange, url: &Url, model: Model) -> Vec<String> {
    if !exchange.is_success() || (exchange.response.is_null() && exchange.method != "GET") {
        return Vec::new();
    }
    let documents = match kinds::is_list(exchange, url) {
        true => items(&exchange.response["value"]),
        false => std::slice::from_ref(&exchange.response),
    };
    let problem = |document: &Value| match model.round_trip(document) {
        Ok(written) => {
            fields::first_loss(document, &written).map(|path| format!("the model does not write {path} back"))
        }
        Err(error) => Some(format!("the model cannot read the answer: {error}")),
    };
    documents.iter().filter_map(problem).collect()
}

/// The difference, if the client takes the answer to mean something that the answer does not mean.
pub(super) async fn check_meaning(exchange: &Exchange, url: &Url) -> Result<Option<String>> {
    let is_poll = kinds::is_poll(url);
    // A failed poll says nothing about its operation, and the client has no outcome to give for it.
    if is_poll && !exchange.is_success() {
        return Ok(None);
    }
    let expected = if is_poll { meaning_of_poll(exchange, url) } else { meaning(exchange) };
    let found = if is_poll { follow_poll(exchange, url).await? } else { send(exchange, url).await? };
    // A write that has ended may be followed all the same.
    let is_careful = !is_poll && expected == Meaning::Success && found == Meaning::OperationRunning;
    if found == expected || is_careful {
        return Ok(None);
    }
    Ok(Some(format!("the answer means {expected:?}, and the client takes it for {found:?}")))
}

/// By ARM's contract with its resource providers, and the documented kinds of 429.
fn meaning(exchange: &Exchange) -> Meaning {
    let is_transient = !matches!(exchange.provisioning_state(), "" | "Succeeded" | "Failed" | "Canceled");
    let compute_collisions = ["OperationPreempted", "ConflictingConcurrentWriteNotAllowed"];
    match (exchange.status, exchange.error_code()) {
        (..300, _) if exchange.method == "GET" => Meaning::Success,
        (202, _) if exchange.header("azure-asyncoperation").or(exchange.header("location")).is_some() => {
            Meaning::OperationRunning
        }
        (..300, _) if is_transient => Meaning::OperationRunning,
        (..300, _) => Meaning::Success,
        (404, "ResourceNotFound" | "ParentResourceNotFound" | "NotFound") => Meaning::Missing(Missing::Resource),
        (404, "ResourceGroupNotFound") => Meaning::Missing(Missing::Group),
        (404, "SubscriptionNotFound") => Meaning::Missing(Missing::Subscription),
        (429, _) if exchange.is_throttled() => Meaning::Throttled,
        (429, _) => Meaning::Busy,
        _ if exchange.is_collision() || compute_collisions.iter().any(|code| exchange.has_code(code)) => Meaning::Busy,
        (412, _) => Meaning::Changed,
        (401, _) => Meaning::SignInFailed,
        (403, _) => Meaning::Forbidden,
        (408 | 500.., _) => Meaning::NoUsableAnswer,
        _ => Meaning::Refused,
    }
}

fn meaning_of_poll(exchange: &Exchange, url: &Url) -> Meaning {
    let displaced = ["CanceledAndSupersededDueToAnotherOperation", "OperationPreempted"];
    if is_location(url) {
        return if exchange.status == 202 { Meaning::OperationRunning } else { Meaning::Success };
    }
    match exchange.response["status"].as_str() {
        Some("Succeeded") => Meaning::Success,
        Some("Failed" | "Canceled") if displaced.iter().any(|code| exchange.has_code(code)) => Meaning::Busy,
        Some("Failed" | "Canceled") if exchange.is_collision() => Meaning::Busy,
        Some("Failed" | "Canceled") => Meaning::OperationFailed,
        _ => Meaning::OperationRunning,
    }
}

/// Whether a poll follows the link in `Location`, and not that in `Azure-AsyncOperation`.
pub(super) fn is_location(url: &Url) -> bool {
    url.path().to_lowercase().contains("/operationresults/") || url.query_pairs().any(|(name, _)| name == "monitor")
}

fn meaning_of_error(error: &Error) -> Meaning {
    match error {
        _ if error.fault().is_some_and(|fault| fault.has_code(POLLED_AGAIN)) => Meaning::OperationRunning,
        Error::NotFound { missing, .. } => Meaning::Missing(*missing),
        Error::Changed(_) => Meaning::Changed,
        Error::Busy { .. } => Meaning::Busy,
        Error::Throttled { .. } => Meaning::Throttled,
        Error::Forbidden(_) => Meaning::Forbidden,
        Error::SignIn(_) => Meaning::SignInFailed,
        Error::Refused(_) => Meaning::Refused,
        Error::Failed(_) => Meaning::OperationFailed,
        Error::Unavailable(_) | Error::UnknownOutcome(_) => Meaning::NoUsableAnswer,
        _ => Meaning::NotUnderstood,
    }
}

/// Has the client make the recorded request, and wait for its operation.
async fn send(exchange: &Exchange, url: &Url) -> Result<Meaning> {
    let client = client_that_gets(vec![recorded_answer(exchange)?])?;
    let target = path_like(url.path());
    let call = Call::new(Priority::Normal).once();
    let body = &exchange.request;
    let result = async {
        let operation = match exchange.method.as_str() {
            "GET" if kinds::is_list(exchange, url) => {
                return client.list(&target, &call, Some::<Value>).await.map(drop);
            }
            "GET" => return client.get::<Value>(&target, &call).await.map(drop),
            "PUT" => client.put(&target, body, Precondition::None, &call).await,
            "PATCH" => client.patch(&target, body, Precondition::None, &call).await,
            "DELETE" => client.delete(&target, Precondition::None, &call).await,
            _ => client.post(&target, body, &call).await,
        };
        operation?.finish().await
    };
    Ok(result.await.map_or_else(|error| meaning_of_error(&error), |()| Meaning::Success))
}

/// Has the client follow an operation whose first poll gets the recorded answer.
async fn follow_poll(exchange: &Exchange, url: &Url) -> Result<Meaning> {
    let header = if is_location(url) { "location" } else { "azure-asyncoperation" };
    let accepted = Response::builder().status(202).header(header, url.as_str()).body(Bytes::new())?;
    let client = client_that_gets(vec![accepted, recorded_answer(exchange)?])?;
    let operation = client
        .post(
            path_like("/providers/Microsoft.Compute/virtualMachineScaleSets/set/delete"),
            &json!({}),
            &Call::new(Priority::Normal).once(),
        )
        .await?;
    Ok(operation.finish().await.map_or_else(|error| meaning_of_error(&error), |()| Meaning::Success))
}

/// A path with the same provider, types and names. What the client makes of an answer does not depend on the rest.
fn path_like(path: &str) -> ResourceId {
    let mut segments = path.split('/').skip_while(|segment| !segment.eq_ignore_ascii_case("providers")).skip(1);
    let provider = ResourceId::provider(&"subscription".into(), segments.next().unwrap_or_default());
    segments.fold(provider, |id, segment| id.join(segment))
}

/// The recorded answer, with its links moved to the host that the client trusts here.
fn recorded_answer(exchange: &Exchange) -> Result<Response<Bytes>> {
    let mut response = Response::builder().status(exchange.status);
    for (name, value) in &exchange.headers {
        let is_link = ["azure-asyncoperation", "location"].iter().any(|link| name.eq_ignore_ascii_case(link));
        response = response.header(name, if is_link { on_simulator(value)?.into() } else { value.clone() });
    }
    let mut body = exchange.response.clone();
    if let Some(link) = body["nextLink"].as_str() {
        body["nextLink"] = on_simulator(link)?.as_str().into();
    }
    Ok(response.body(if body.is_null() { Bytes::new() } else { body.to_string().into() })?)
}

/// A client in this process whose requests get these answers in turn. Later requests are told of an operation that has
/// failed with [`POLLED_AGAIN`], which as the next page of a list is an empty one.
fn client_that_gets(answers: Vec<Response<Bytes>>) -> Result<Client> {
    let answers = Arc::new(Mutex::new(answers.into_iter()));
    let transport = tower::service_fn(move |request: Request<Bytes>| {
        let json = |body: Value| Response::new(Bytes::from(body.to_string()));
        let answer = if request.method() == Method::GET && request.uri().path().ends_with("/token") {
            json(json!({"access_token": "token", "expires_in": "86400"}))
        } else {
            answers.lock().next().unwrap_or_else(|| {
                let error = json!({"code": POLLED_AGAIN});
                let mut failure =
                    json(json!({"status": "Failed", "error": error, "properties": {"provisioningState": "Failed"}}));
                if on_simulator(&request.uri().to_string()).is_ok_and(|url| is_location(&url)) {
                    *failure.status_mut() = http::StatusCode::BAD_REQUEST;
                }
                failure
            })
        };
        ready(Ok::<_, Infallible>(answer))
    });
    let cloud = Cloud::Known(Endpoints::new(URL, URL, URL)?);
    let credential = Credential::Managed(ManagedIdentity::System, MetadataSource::Instance(URL.into()));
    Ok(Client::new(Settings::new(cloud, credential, Transport::from_service(transport))))
}
