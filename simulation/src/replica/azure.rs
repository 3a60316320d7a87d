//! The wire to Azure.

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
        if request.method() != Method::GET {
            self.world.lock().check_leadership(self.number);
        }
        // What has been sent arrives, whatever becomes of its sender.
        let exchange = tokio::spawn(Arc::clone(&self).exchange(request));
        let (call, answer) = exchange.await.map_err(|_| ConnectionLost)?;
        if let Some((call, answer)) = call.as_ref().zip(answer.as_ref().ok()) {
            self.warnings.lock().hear(call, answer);
        }
        answer
    }

    async fn exchange(
        self: Arc<Self>,
        request: Request<Bytes>,
    ) -> (Option<Call>, Result<Response<Bytes>, ConnectionLost>) {
        let closed = self.warnings.lock().in_force();
        let [there, back] = [(); 2].map(|()| {
            let mut world = self.world.lock();
            let rate = world.weather.azure_faults;
            world.latency(rate)
        });
        sleep(there).await;
        let answer = {
            let mut world = self.world.lock();
            let before = (request.method() != Method::GET).then(|| world.before_azure_write());
            let (call, answer) = world.azure.clone().answer_now(&request, |call| world.spoil(call));
            if let Some(call) = &call {
                tracing::debug!(
                    process = self.number,
                    "AZURE {} {} {}",
                    call.status,
                    call.method,
                    call.path.splitn(8, '/').last().unwrap_or_default()
                );

                world.digest((call.method.as_str(), &call.path, request.body(), call.status));
                world.check_budget(&closed, call);
                if let Some(before) = before {
                    world.check_azure_write(call, &before);
                }
            }
            (call, answer)
        };
        sleep(back).await;
        answer
    }
}
