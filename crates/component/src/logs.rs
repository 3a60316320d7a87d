//! Structured logs, on standard error.

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// How to log.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// Verbosity. From 4, every read from Azure is logged
    #[arg(long = "v", short = 'v', default_value_t = 0, value_name = "LEVEL")]
    verbosity: u32,
    /// The format of each line
    #[arg(
        long,
        alias = "logging-format",
        value_enum,
        default_value = "text",
        ignore_case = true,
        value_name = "FORMAT"
    )]
    log_format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogFlags {
    /// Starts logging.
    pub fn install(&self) {
        self.install_from(if self.verbosity < 4 { Level::INFO } else { Level::DEBUG });
    }

    /// For a command whose output is its report: only errors are logged, below `--v=4`.
    pub fn install_quietly(&self) {
        self.install_from(if self.verbosity < 4 { Level::ERROR } else { Level::DEBUG });
    }

    fn install_from(&self, ours: Level) {
        // Libraries stay quiet at any verbosity: they log requests whole, and we report their errors ourselves.
        let targets =
            Targets::new().with_target("azure_ccm", ours).with_target("cloud_", ours).with_target("audit", ours);
        let lines = fmt::layer().with_writer(std::io::stderr);
        let lines =
            if self.log_format == Format::Json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
        tracing_subscriber::registry().with(lines).with(targets).try_init().ok();
    }
}
