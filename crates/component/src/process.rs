//! Starting and stopping.

use std::{fmt::Display, io, process::ExitCode};

use tokio::runtime::Builder;

/// Runs a program's main future on `runtime`, and logs each line of the error with which it ends.
pub fn run<E: Display>(runtime: Builder, main: impl Future<Output = Result<(), E>>) -> ExitCode {
    exit_code(block_on_runtime(runtime, main))
}

/// Runs `work` to its end on this thread, in a runtime of its own.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    // The work is nearly all waiting, and each further thread would bring an arena of the allocator's.
    let mut runtime = Builder::new_current_thread();
    runtime.max_blocking_threads(4);
    block_on_runtime(runtime, work)
}

fn block_on_runtime<T>(mut runtime: Builder, work: impl Future<Output = T>) -> io::Result<T> {
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let runtime = runtime.enable_all().build()?;
    let output = runtime.block_on(work);
    // A DNS lookup that hangs must not delay the exit.
    runtime.shutdown_background();
    Ok(output)
}

/// The exit status for what [`block_on`] gave. Each line of an error is logged.
pub fn exit_code<E: Display>(outcome: io::Result<Result<(), E>>) -> ExitCode {
    let message = match outcome {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => error.to_string(),
        Err(error) => format!("cannot start the async runtime: {error}"),
    };
    for line in message.lines() {
        tracing::error!("{line}");
    }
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
