//! The connections to the API server, which are replaced when they fall silent or the credentials change.
//!
//! When a control plane VM dies, its connections get no reset: they only stop answering, the idle ones too. So the
//! first sign of silence retires the whole pool.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use bytes::Bytes;
use futures::stream;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use kube::{Client, Config, client::Body};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tower::{BoxError, service_fn};

use super::rotation::Rotation;

/// How long the head of an answer may take. An overloaded API server queues a request for up to 15 s.
const HEAD_TIMEOUT: Duration = Duration::from_secs(35);
/// How late the API server may be in ending a watch.
const WATCH_GRACE: Duration = Duration::from_secs(8);
/// If a caller gives up on a request that has had no answer for this long, later requests get new connections.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(2);
const SILENT: &str = "the connection to the API server has fallen silent";

/// A client for `config`. With a `rotation`, it follows changes of the kubeconfig's credentials.
pub(super) fn connect(config: Config, rotation: Option<Rotation>) -> kube::Result<Client> {
    let connections = Arc::new(Connections {
        pool: ArcSwap::from_pointee(Pool::new(config)?),
        rotation: rotation.map(tokio::sync::Mutex::new),
    });
    Ok(Client::new(service_fn(move |request| Arc::clone(&connections).send(request)), "default"))
}

struct Connections {
    pool: ArcSwap<Pool>,
    rotation: Option<tokio::sync::Mutex<Rotation>>,
}

struct Pool {
    config: Config,
    client: Client,
    /// Fails the requests that are under way.
    dead: CancellationToken,
}

impl Pool {
    fn new(config: Config) -> kube::Result<Self> {
        Ok(Self { client: Client::try_from(config.clone())?, config, dead: CancellationToken::new() })
    }
}

impl Connections {
    async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, BoxError>>, BoxError> {
        self.follow_rotation().await;
        let watch_time = watch_time(request.uri());
        let pool = self.pool.load_full();
        let mut exchange = Exchange { connections: self, pool, unanswered_since: Some(Instant::now()) };
        // A late head may only mean overload. Dropping the exchange then replaces the pool, and fails no other request.
        let response = exchange.unless_silent(None, exchange.pool.client.send(request));
        let response = timeout(HEAD_TIMEOUT, response).await.map_err(|_| SILENT)?;
        exchange.unanswered_since = None;

        let (head, body) = response??.into_parts();
        let body_deadline = watch_time.map(|time| Instant::now() + time + WATCH_GRACE);
        let frames = stream::try_unfold((exchange, body), move |(exchange, mut body)| async move {
            let frame = exchange.unless_silent(body_deadline, body.frame()).await?.transpose()?;
            Ok::<_, BoxError>(frame.map(|frame| (frame, (exchange, body))))
        });
        Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
    }

    async fn follow_rotation(&self) {
        // If the lock is taken, another request is already looking.
        let Some(Ok(mut rotation)) = self.rotation.as_ref().map(tokio::sync::Mutex::try_lock) else { return };
        let Some(config) = rotation.changed_config(&self.pool.load_full().config).await else { return };
        match Pool::new(config) {
            Ok(pool) => {
                tracing::info!("The kubeconfig's credentials have changed, and new requests use them");
                self.pool.store(Arc::new(pool));
            }
            // The certificate may have been written before its key. The key's change will bring us here again.
            Err(error) => tracing::warn!(%error, "The kubeconfig's new credentials cannot be used; the old ones stay"),
        }
    }

    /// Gives later requests new connections, unless `old` has been replaced already. Returns whether it is out of use.
    fn replace(&self, old: &Arc<Pool>) -> bool {
        if !Arc::ptr_eq(old, &self.pool.load()) {
            return true;
        }
        match Pool::new(old.config.clone()) {
            Ok(pool) => {
                self.pool.compare_and_swap(old, Arc::new(pool));
                true
            }
            Err(error) => {
                tracing::warn!(%error, "Cannot make new connections to the API server");
                false
            }
        }
    }
}

/// One request and its answer.
struct Exchange {
    connections: Arc<Connections>,
    pool: Arc<Pool>,
    unanswered_since: Option<Instant>,
}

impl Exchange {
    /// Waits for `io`, unless this exchange passes `deadline` or another of the same pool has passed its own.
    async fn unless_silent<T>(
        &self,
        deadline: Option<Instant>,
        io: impl Future<Output = T>,
    ) -> Result<T, &'static str> {
        tokio::select! {
            biased;
            output = io => Ok(output),
            () = self.pool.dead.cancelled() => Err(SILENT),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                if self.connections.replace(&self.pool) {
                    self.pool.dead.cancel();
                }
                Err(SILENT)
            }
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let has_waited = self.unanswered_since.is_some_and(|sent| sent.elapsed() >= SUSPICIOUS_SILENCE);
        // A new client spawns a task, which it cannot do once the runtime is gone.
        if has_waited && tokio::runtime::Handle::try_current().is_ok() {
            self.connections.replace(&self.pool);
        }
    }
}

/// For a watch, the time after which the API server is to end it.
fn watch_time(uri: &Uri) -> Option<Duration> {
    let parameters = || uri.query().unwrap_or_default().split('&');
    if !parameters().any(|parameter| parameter == "watch=true") {
        return None;
    }
    let seconds = parameters().find_map(|parameter| parameter.strip_prefix("timeoutSeconds="))?;
    seconds.parse().ok().map(Duration::from_secs)
}
