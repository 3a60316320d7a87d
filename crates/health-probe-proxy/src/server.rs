//! Accepts probes and answers them.

use std::{collections::VecDeque, convert::Infallible, io, io::Cursor, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{forward::forward, proxy_header};

/// Beyond this, the oldest connection is closed. Refusing new ones instead would let idle clients fail the probe.
const MAX_CONNECTIONS: usize = 128;
/// How long a connection may stay silent before its PROXY header, and before each request.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// How long probes that have arrived get to be answered at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// Accepting fails while the process is out of file descriptors, and would fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

struct Responder<F> {
    target_port: u16,
    is_draining: F,
}

/// Answers probes until `shutdown` ends: with 503 while `is_draining`, and otherwise as `target_port` on loopback answers.
pub async fn serve<F>(listener: TcpListener, target_port: u16, is_draining: F, shutdown: impl Future<Output = ()>)
where
    F: Fn() -> bool + Send + Sync + 'static,
{
    let responder = Arc::new(Responder { target_port, is_draining });
    let mut connections = VecDeque::<AbortOnDropHandle<()>>::new();
    let mut start = |stream| {
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front();
        }
        let connection = Arc::clone(&responder).serve_connection(stream).map(|outcome| {
            if let Err(error) = outcome {
                tracing::debug!(%error, "A connection to the health probe port failed");
            }
        });
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
    };

    let mut shutdown = pin!(shutdown);
    loop {
        tokio::select! {
            () = &mut shutdown => break,
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => start(stream),
                Err(error) => {
                    tracing::warn!(%error, "Cannot accept a health probe");
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            },
        }
    }
    // Closing the port resets the connections in its backlog, and one reset probe takes the Node out of rotation.
    while let Some(Ok((stream, _))) = listener.accept().now_or_never() {
        start(stream);
    }
    drop(listener);
    timeout(SHUTDOWN_GRACE, futures::future::join_all(connections)).await.ok();
}

impl<F: Fn() -> bool + Send + Sync + 'static> Responder<F> {
    async fn serve_connection(self: Arc<Self>, mut stream: TcpStream) -> io::Result<()> {
        let request_start = timeout(READ_TIMEOUT, skip_proxy_header(&mut stream)).await??;
        let (reader, writer) = stream.into_split();
        let stream = tokio::io::join(Cursor::new(request_start).chain(reader), writer);
        let service = service_fn(|request| self.answer(request).map(Ok::<_, Infallible>));
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(READ_TIMEOUT)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        if (self.is_draining)() {
            return plain_text(StatusCode::SERVICE_UNAVAILABLE, "the node is draining\n");
        }
        forward(request, self.target_port).await.unwrap_or_else(|error| {
            tracing::warn!(port = self.target_port, %error, "kube-proxy does not answer, so the health probe fails");
            plain_text(StatusCode::BAD_GATEWAY, "kube-proxy does not answer\n")
        })
    }
}

/// Reads past the PROXY header, if there is one, and returns what was read of the request.
async fn skip_proxy_header(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut received = Vec::with_capacity(512);
    loop {
        if let Some(length) = proxy_header::length(&received).map_err(io::Error::other)? {
            return Ok(received.split_off(length));
        }
        if stream.read_buf(&mut received).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

fn plain_text(status: StatusCode, text: &'static str) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response
}
