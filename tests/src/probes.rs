//! Both ends of a health probe, on loopback.

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

/// Stands in for kube-proxy's health port, and always answers 200. Dropping this closes the port.
#[derive(Debug)]
pub struct KubeProxy {
    /// The port on loopback.
    pub port: u16,
    _task: JoinSet<()>,
}

impl KubeProxy {
    /// Listens on a free port.
    pub async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let mut task = JoinSet::new();
        task.spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                if stream.read(&mut [0; 1024]).await.is_ok() {
                    stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.ok();
                }
            }
        });
        Ok(Self { port, _task: task })
    }
}

/// Sends one HTTP probe to a port of loopback, and returns the status of the answer.
pub async fn probe(port: u16, path: &str) -> Result<u16> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    Ok(answer.split(' ').nth(1).context("the answer has no status")?.parse()?)
}
