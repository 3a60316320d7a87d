//! The connection to the API server.

use std::{convert::Infallible, sync::Arc, time::Duration};

use azure_ccm_arm_sim::json::text;
use bytes::Bytes;
use futures::stream;
use http::Response;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tower::BoxError;

use super::Process;
use crate::{
    faults::{pick, random_duration},
    kubernetes::{Kind, Reply, Request, Selection},
    world::World,
};

type Body = UnsyncBoxBody<Bytes, Infallible>;

const WATCH_TIME: Duration = Duration::from_secs(285);

#[derive(Clone, Copy)]
enum Fault {
    ServerError,
    LostAnswer,
}

/// What happens to one request on its way.
struct Delivery {
    request_time: Duration,
    answer_time: Duration,
    fault: Option<Fault>,
}

impl Delivery {
    fn random(world: &mut World, request: &Request) -> Self {
        let mut rate = world.fault_rates.kubernetes_errors;
        // Polls come every two seconds, and their faults would swamp the count.
        if matches!(request.kind, Some(Kind::Leases | Kind::Secrets)) {
            rate /= 10.0;
        }
        let mut delivery = Self { request_time: world.latency(rate), answer_time: world.latency(rate), fault: None };
        let is_list = request.name.is_empty() && request.kind.is_some();
        if is_list {
            delivery.answer_time += random_duration(&mut world.rng, world.fault_rates.max_list_time);
        }
        if world.rng.f64() < rate {
            delivery.fault = Some(pick(&mut world.rng, [Fault::ServerError, Fault::LostAnswer]));
        }
        delivery
    }
}

impl Process {
    pub(super) async fn call_kubernetes(
        self: Arc<Self>,
        request: http::Request<kube::client::Body>,
    ) -> Result<Response<Body>, BoxError> {
        let (head, body) = request.into_parts();
        let request = Request::new(&head, &body.collect_bytes().await?);
        if self.is_cut_off() {
            sleep(Duration::from_secs(1)).await;
            return Err("no route to host".into());
        }
        if let Some((kind, version)) = request.kind.zip(request.watch) {
            let time = request.timeout.unwrap_or(WATCH_TIME);
            return Ok(Response::new(self.watch(Selection { kind, name: request.selected_name }, version, time)));
        }
        if self.needs_lease && request.is_write() && request.kind != Some(Kind::Leases) {
            self.world.lock().check_leadership(self.number);
        }
        self.world.lock().requests_on_their_way += 1;
        let reply = tokio::spawn(self.exchange_with_kubernetes(request)).await?.ok_or("connection reset")?;
        Ok(Response::builder().status(reply.status).body(Full::from(reply.body.to_string()).boxed_unsync())?)
    }

    fn is_cut_off(&self) -> bool {
        self.ended.is_cancelled() || Instant::now() < *self.cut_off_until.lock()
    }

    /// `None` if the answer is lost.
    async fn exchange_with_kubernetes(self: Arc<Self>, request: Request) -> Option<Reply> {
        let delivery = Delivery::random(&mut self.world.lock(), &request);
        sleep(delivery.request_time).await;
        self.world.lock().requests_on_their_way -= 1;
        let reply = match delivery.fault {
            Some(Fault::ServerError) => {
                self.world.lock().record_fault("Kubernetes: 5xx");
                Some(Reply::refusal(500))
            }
            Some(Fault::LostAnswer) => {
                self.serve(&request);
                self.world.lock().record_fault("Kubernetes: lost answer");
                None
            }
            None => Some(self.serve(&request)),
        };
        sleep(delivery.answer_time).await;
        reply
    }

    fn serve(&self, request: &Request) -> Reply {
        let mut world = self.world.lock();
        world.count_kubernetes_request(self.number, request);
        let (reply, written) = match world.outage.as_ref().and_then(|outage| outage.refusal_by_kubernetes(request)) {
            Some(status) => (Reply::refusal(status), None),
            None => world.kubernetes.serve(request),
        };
        if let Some(kind) = request.kind {
            world.add_to_digest((request.method.as_str(), kind as u8, &request.name, reply.status));
            if matches!(kind, Kind::Nodes | Kind::Services | Kind::EndpointSlices) {
                tracing::debug!(
                    process = self.number,
                    "KUBERNETES {} {} {kind:?} {} {}",
                    reply.status,
                    request.method,
                    request.name,
                    request.body
                );
            }
        }
        if request.kind.is_none() {
            world.checks.note_event(text(&request.body["involvedObject"]["name"]), text(&request.body["message"]));
        }
        if let Some(written) = written {
            world.check_kubernetes_write(self.number, &written);
        }
        reply
    }

    fn watch(self: Arc<Self>, selection: Selection, version: u64, time: Duration) -> Body {
        let breaks = *self.world.lock().kubernetes.breaks.borrow();
        let ends = Instant::now() + time;
        let lines = stream::unfold(Some(version), move |version| {
            let process = Arc::clone(&self);
            let selection = selection.clone();
            async move {
                let version = version?;
                let (next_version, line) = match timeout_at(ends, process.next_line(&selection, version, breaks)).await
                {
                    Ok(next) => next?,
                    Err(_) => (None, process.bookmark(&selection, version)?),
                };
                Some((Ok(Frame::data(line)), next_version))
            }
        });
        StreamBody::new(lines).boxed_unsync()
    }

    /// A watch that has had every event ends with the current version.
    fn bookmark(&self, selection: &Selection, version: u64) -> Option<Bytes> {
        let store = &self.world.lock().kubernetes;
        if self.is_cut_off() || !matches!(store.next_event(selection, version), Ok(None)) {
            return None;
        }
        let object =
            json!({"apiVersion": "v1", "kind": "", "metadata": {"resourceVersion": store.version().to_string()}});
        Some(format!("{}\n", json!({"type": "BOOKMARK", "object": object})).into())
    }

    /// Gives a line with the version to go on from, which is `None` after the last line.
    async fn next_line(&self, selection: &Selection, version: u64, breaks: u64) -> Option<(Option<u64>, Bytes)> {
        let mut changes = self.world.lock().kubernetes.breaks.subscribe();
        while *changes.borrow_and_update() == breaks {
            let next = self.world.lock().kubernetes.next_event(selection, version);
            let lag = self.world.lock().fault_rates.watch_lag;
            match next {
                Ok(None) => changes.changed().await.ok()?,
                Ok(Some(event)) => {
                    sleep_until(event.at + lag + Duration::from_millis(5)).await;
                    return (!self.is_cut_off()).then_some((Some(event.version), event.line));
                }
                Err(_) => {
                    return Some((
                        None,
                        format!("{{\"type\":\"ERROR\",\"object\":{}}}\n", Reply::refusal(410).body).into(),
                    ));
                }
            }
        }
        None
    }
}
