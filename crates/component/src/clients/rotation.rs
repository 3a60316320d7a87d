//! Notices when a kubeconfig's credentials are rotated, in the file itself or in the files that it names.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::time::Instant;

const CHECK_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct Rotation {
    kubeconfig: String,
    /// The server that the kubeconfig named at start.
    server: http::Uri,
    fingerprint: u64,
    checked: Instant,
}

impl Rotation {
    /// `config` is what has just been read from the file `kubeconfig`.
    pub(super) fn new(kubeconfig: &str, config: &Config) -> Self {
        Self {
            kubeconfig: kubeconfig.into(),
            server: config.cluster_url.clone(),
            fingerprint: fingerprint(kubeconfig, config),
            checked: Instant::now(),
        }
    }

    /// `current` with new credentials, if a file has changed since the last call.
    pub(super) async fn changed_config(&mut self, current: &Config) -> Option<Config> {
        if self.checked.elapsed() < CHECK_PERIOD {
            return None;
        }
        self.checked = Instant::now();
        let file = Kubeconfig::read_from(&self.kubeconfig).ok()?;
        let new = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.ok()?;
        let fingerprint = fingerprint(&self.kubeconfig, &new);
        if fingerprint == self.fingerprint {
            return None;
        }
        self.fingerprint = fingerprint;
        // The controllers must never move to another cluster while they run.
        if new.cluster_url != self.server {
            tracing::warn!("The kubeconfig now names another server, which takes a restart");
            return None;
        }
        let mut config = current.clone();
        config.auth_info = new.auth_info;
        config.root_cert = new.root_cert;
        Some(config)
    }
}

fn fingerprint(kubeconfig: &str, config: &Config) -> u64 {
    let mut hasher = DefaultHasher::new();
    config.root_cert.hash(&mut hasher);
    let named = [&config.auth_info.client_certificate, &config.auth_info.client_key];
    for path in named.into_iter().filter_map(Option::as_deref).chain([kubeconfig]) {
        std::fs::read(path).ok().hash(&mut hasher);
    }
    hasher.finish()
}
