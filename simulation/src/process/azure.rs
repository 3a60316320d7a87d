//! The connection to Azure.

use std::sync::Arc;

use azure_ccm_arm_sim::{Call, ConnectionLost};
use bytes::Bytes;
use http::{Method, Request, Response};
use tokio::time::sleep;

use super::Process;

impl Process {
    pub(super) async fn call_azure(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, ConnectionLost> {
        if self.ended.is_cancelled() {
            return Err(ConnectionLost);
        }
        if is_write(&request) {
            self.world.lock().check_leadership(self.number);
        }
        self.world.lock().requests_on_their_way += 1;
        // What has been sent arrives, whatever becomes of its sender.
        let exchange = tokio::spawn(Arc::clone(&self).exchange(request));
        let (call, answer) = exchange.await.map_err(|_| ConnectionLost)?;
        if let Some((call, answer)) = call.as_ref().zip(answer.as_ref().ok()) {
            self.throttles.lock().record(call, answer);
        }
        answer
    }

    async fn exchange(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> (Option<Call>, Result<Response<Bytes>, ConnectionLost>) {
        let closed = self.throttles.lock().closed_limits();
        let [request_time, answer_time] = [(); 2].map(|()| {
            let mut world = self.world.lock();
            let rate = world.fault_rates.azure_errors;
            world.latency(rate)
        });
        let is_write = is_write(&request);
        let existed_when_sent = is_write && !self.world.lock().azure.get(request.uri().path()).is_null();
        sleep(request_time).await;
        let answer = {
            let mut world = self.world.lock();
            world.requests_on_their_way -= 1;
            let before = is_write.then(|| world.snapshot_before(request.uri().path(), existed_when_sent));
            let (call, answer) = world.azure.clone().answer_now(&request, |call| world.choose_fault(call));
            if let Some(call) = &call {
                tracing::debug!(
                    process = self.number,
                    "AZURE {} {} {}",
                    call.status,
                    call.method,
                    call.path.splitn(8, '/').last().unwrap_or_default()
                );
                if is_write {
                    tracing::trace!("BODY {}", String::from_utf8_lossy(request.body()));
                }
                world.add_to_digest((call.method.as_str(), &call.path, request.body(), call.status));
                world.check_budget(&closed, call);
                if let Some(before) = before {
                    world.check_azure_write(call, &before);
                }
            }
            (call, answer)
        };
        sleep(answer_time).await;
        answer
    }
}

/// A request for a token is a POST, but no write.
fn is_write(request: &Request<Bytes>) -> bool {
    request.method() != Method::GET && request.uri().path().starts_with("/subscriptions/")
}
