//! The wire to the API server.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::stream;
use http::Response;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tower::BoxError;

use super::Process;
use crate::{
    kubernetes::{Kind, Reply, Request},
    weather::up_to,
};

type Body = UnsyncBoxBody<Bytes, Infallible>;

const WATCH_TIME: Duration = Duration::from_secs(285);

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
            return Ok(Response::new(self.watch(kind, version)));
        }
        if request.is_write() && request.kind != Some(Kind::Leases) {
            self.world.lock().check_leadership(self.number);
        }
        let reply = tokio::spawn(self.exchange_with_kubernetes(request)).await?.ok_or("connection reset")?;
        Ok(Response::builder().status(reply.status).body(Full::from(reply.body.to_string()).boxed_unsync())?)
    }

    fn is_cut_off(&self) -> bool {
        self.ended.is_cancelled() || Instant::now() < *self.cut_off_until.lock()
    }

    async fn exchange_with_kubernetes(self: Arc<Self>, request: Request) -> Option<Reply> {
        let (there, back, fault) = {
            let world = &mut *self.world.lock();
            let is_list = request.name.is_empty() && request.kind.is_some();
            let listing = if is_list {
                up_to(&mut world.dice, world.weather.list_time.as_millis() as u64)
            } else {
                Duration::ZERO
            };
            // Polls come every two seconds, and their faults would swamp the count.
            let is_poll = matches!(request.kind, Some(Kind::Leases | Kind::Secrets));
            let rate = world.weather.kubernetes_faults / if is_poll { 10.0 } else { 1.0 };
            let fault = (world.dice.f64() < rate).then(|| world.dice.bool());
            (world.latency(rate), world.latency(rate) + listing, fault)
        };
        sleep(there).await;
        let reply = match fault {
            Some(true) => {
                self.world.lock().note_fault("Kubernetes: 5xx");
                Some(Reply::refusal(500))
            }
            Some(false) => {
                self.serve(&request);
                self.world.lock().note_fault("Kubernetes: lost answer");
                None
            }
            None => Some(self.serve(&request)),
        };
        sleep(back).await;
        reply
    }

    fn serve(&self, request: &Request) -> Reply {
        let mut world = self.world.lock();
        let (reply, written) = world.kubernetes.serve(request);
        if let Some(kind) = request.kind {
            world.digest((request.method.as_str(), kind as u8, &request.name, reply.status));
            if matches!(kind, Kind::Nodes | Kind::Services | Kind::Slices) {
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
        if let Some(written) = written {
            world.check_kubernetes_write(self.number, &written);
        }
        reply
    }

    fn watch(self: Arc<Self>, kind: Kind, version: u64) -> Body {
        let breaks = *self.world.lock().kubernetes.breaks.borrow();
        let ends = Instant::now() + WATCH_TIME;
        let lines = stream::unfold(Some(version), move |version| {
            let process = Arc::clone(&self);
            async move {
                let (version, line) = timeout_at(ends, process.next_line(kind, version?, breaks)).await.ok()??;
                Some((Ok(Frame::data(line)), version))
            }
        });
        StreamBody::new(lines).boxed_unsync()
    }

    /// With the version to go on from, unless it is the last.
    async fn next_line(&self, kind: Kind, version: u64, breaks: u64) -> Option<(Option<u64>, Bytes)> {
        let mut news = self.world.lock().kubernetes.breaks.subscribe();
        while *news.borrow_and_update() == breaks {
            let (next, lag) = {
                let world = self.world.lock();
                (world.kubernetes.next_event(kind, version), world.weather.watch_lag)
            };
            match next {
                Ok(None) => news.changed().await.ok()?,
                Ok(Some((version, at, line))) => {
                    sleep_until(at + lag + Duration::from_millis(5)).await;
                    return (!self.is_cut_off()).then_some((Some(version), line));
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
