//! Starting and stopping.

use std::{fmt::Display, process::ExitCode};

/// Runs a program's main future, and logs each line of the error with which it ends.
pub fn run<E: Display>(mut runtime: tokio::runtime::Builder, main: impl Future<Output = Result<(), E>>) -> ExitCode {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let outcome = runtime.enable_all().build().map_err(|error| error.to_string()).and_then(|runtime| {
        let outcome = runtime.block_on(main).map_err(|error| error.to_string());
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    error.lines().for_each(|line| tracing::error!("{line}"));
    ExitCode::FAILURE
}

/// Ends at the next SIGTERM or SIGINT.
#[cfg(unix)]
pub async fn termination() {
    use tokio::signal::unix::{SignalKind, signal};
    match signal(SignalKind::terminate()) {
        Ok(mut terminate) => tokio::select! {
            _ = terminate.recv() => {}
            Ok(()) = tokio::signal::ctrl_c() => {}
        },
        Err(_) => std::future::pending().await,
    }
}

/// Ends at the next Ctrl-C, or when the container or machine is shut down.
#[cfg(windows)]
pub async fn termination() {
    match tokio::signal::windows::ctrl_shutdown() {
        Ok(mut shutdown) => tokio::select! {
            _ = shutdown.recv() => {}
            Ok(()) = tokio::signal::ctrl_c() => {}
        },
        Err(_) => std::future::pending().await,
    }
}

/// This machine's host name, in lower case.
pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().trim().to_lowercase()
}
