//! A way to the API server that can be cut.

use std::net::Ipv4Addr;

use anyhow::Result;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub(crate) struct Relay {
    pub(crate) port: u16,
    is_open: watch::Sender<bool>,
}

impl Relay {
    pub(crate) async fn to(server: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (port, (is_open, state)) = (listener.local_addr()?.port(), watch::channel(true));
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut state = state.clone();
                tokio::spawn(async move {
                    let carry = async {
                        copy_bidirectional(&mut client, &mut TcpStream::connect((Ipv4Addr::LOCALHOST, server)).await?)
                            .await
                    };
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|is_open| !is_open) => {}
                        _ = carry => return,
                    }
                    // A partition answers nothing, not even with a reset.
                    drop(state.wait_for(|is_open| *is_open).await);
                });
            }
        });
        Ok(Self { port, is_open })
    }

    pub(crate) fn set_open(&self, is_open: bool) {
        self.is_open.send_replace(is_open);
    }
}
