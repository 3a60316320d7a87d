//! A TCP proxy before the API server, whose connections can be made to fail.

use std::net::Ipv4Addr;

use anyhow::Result;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub(crate) struct Relay {
    pub(crate) port: u16,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy)]
struct State {
    server: u16,
    is_open: bool,
    /// A connection falls silent once this differs from what it was when the connection was made.
    generation: u32,
}

impl Relay {
    pub(crate) async fn to(server: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let (state, follower) = watch::channel(State { server, is_open: true, generation: 0 });
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, follower.clone()));
            }
        });
        Ok(Self { port, state })
    }

    /// While the relay is closed, no connection gets an answer, not even a reset: a network partition.
    pub(crate) fn set_open(&self, is_open: bool) {
        self.state.send_modify(|state| state.is_open = is_open);
    }

    /// As when a control plane VM dies behind a load balancer: only new connections work.
    pub(crate) fn silence_present_connections(&self) {
        self.state.send_modify(|state| state.generation += 1);
    }

    /// Closes every connection, and leads new ones to another server.
    pub(crate) fn switch_to(&self, server: u16) {
        self.state.send_modify(|state| state.server = server);
    }
}

async fn carry(mut client: TcpStream, mut state: watch::Receiver<State>) {
    let first = *state.borrow();
    let is_silent = |now: &State| !now.is_open || now.generation != first.generation;
    let copy = async {
        copy_bidirectional(&mut client, &mut TcpStream::connect((Ipv4Addr::LOCALHOST, first.server)).await?).await
    };
    tokio::select! {
        biased;
        _ = state.wait_for(|now| is_silent(now) || now.server != first.server) => {}
        _ = copy => return,
    }
    drop(state.wait_for(|now| !is_silent(now)).await);
}
