//! Recordings of traffic to Azure: one file for each session, and one exchange as JSON on each line.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

/// One request and its answer.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Exchange {
    /// Seconds since the session began, if they are known.
    #[serde(default)]
    pub at: Option<f64>,
    /// The HTTP method.
    pub method: String,
    /// The request's URL, or its path and query.
    pub url: String,
    /// The request's body, or null.
    #[serde(default)]
    pub request: Value,
    /// The request's preconditions.
    #[serde(default)]
    pub request_headers: BTreeMap<String, String>,
    /// The answer's status.
    pub status: u16,
    /// The answer's headers.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// The answer's body, or null.
    #[serde(default)]
    pub response: Value,
}

/// The exchanges of one file.
#[derive(Clone, Debug)]
pub struct Recording {
    /// The file's name.
    pub name: String,
    /// Each exchange with the number of its line, in order.
    pub exchanges: Vec<(usize, Exchange)>,
}

/// A URL of a recording, on the simulator's host.
pub(crate) fn on_simulator(url: &str) -> Result<Url> {
    let base = Url::parse(azure_ccm_arm_sim::URL)?;
    let recorded = base.join(url).with_context(|| format!("{url:?} is not a URL"))?;
    let mut moved = base;
    moved.set_path(recorded.path().replace("//", "/").trim_end_matches('/'));
    moved.set_query(recorded.query());
    Ok(moved)
}

impl Exchange {
    /// A header of the answer, by its name in any letter case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(held, _)| held.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    /// Whether the status is 2xx.
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The answer's error, with or without its wrapper.
    fn error(&self) -> &Value {
        self.response.get("error").unwrap_or(&self.response)
    }

    /// The code of the answer's error; empty if there is none.
    pub fn error_code(&self) -> &str {
        self.error()["code"].as_str().unwrap_or_default()
    }

    /// Whether the answer's error, or one of the error's details, has this code.
    pub fn has_code(&self, code: &str) -> bool {
        let details = azure_ccm_arm_sim::json::items(&self.error()["details"]);
        self.error_code() == code || details.iter().any(|detail| detail["code"] == code)
    }

    /// Whether Azure refused the request because another operation holds a resource.
    pub(crate) fn is_collision(&self) -> bool {
        self.has_code("RetryableErrorDueToAnotherOperation") || self.has_code("AnotherOperationInProgress")
    }

    /// Whether a request limit was reached.
    pub(crate) fn is_throttled(&self) -> bool {
        let limits = ["TooManyRequests", "RetryableErrorDueToTooManyCalls", "RetryableErrorDueTooHighReadDataSize"];
        let is_busy = self.error_code() == "RetryableError" && !limits.iter().any(|code| self.has_code(code));
        self.status == 429 && !is_busy
    }

    pub(crate) fn provisioning_state(&self) -> &str {
        self.response["properties"]["provisioningState"].as_str().unwrap_or_default()
    }

    fn validate(&self) -> Result<()> {
        let methods = ["GET", "HEAD", "PUT", "PATCH", "POST", "DELETE"];
        ensure!(
            methods.contains(&self.method.as_str()),
            "the method {:?} is none of {}",
            self.method,
            methods.join(", ")
        );
        ensure!((100..600).contains(&self.status), "{} is not an HTTP status", self.status);
        ensure!(self.url.starts_with('/') || self.url.starts_with("http"), "{:?} is not a URL", self.url);
        on_simulator(&self.url)?;
        for (name, value) in self.request_headers.iter().chain(&self.headers) {
            let is_valid = name.parse::<http::HeaderName>().is_ok() && value.parse::<http::HeaderValue>().is_ok();
            ensure!(is_valid, "the header {name:?} is not valid in HTTP");
        }
        Ok(())
    }
}

impl Recording {
    /// Reads every `.jsonl` file of a folder, in the order of their names.
    pub fn read_folder(folder: &Path) -> Result<Vec<Self>> {
        let cannot_read = || format!("cannot read the folder {}", folder.display());
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).with_context(cannot_read)? {
            let path = entry.with_context(cannot_read)?.path();
            if path.extension().is_some_and(|extension| extension == "jsonl") {
                files.push(path);
            }
        }
        files.sort();
        let recordings = files.iter().map(|file| Self::read(file)).collect::<Result<Vec<_>>>()?;
        let has_exchanges = recordings.iter().any(|recording| !recording.exchanges.is_empty());
        ensure!(has_exchanges, "{} has no .jsonl file with an exchange in it", folder.display());
        Ok(recordings)
    }

    fn read(file: &Path) -> Result<Self> {
        let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        let mut exchanges = Vec::new();
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
            let exchange = parse(line).with_context(|| format!("{}:{number} is not an exchange", file.display()))?;
            exchanges.push((number, exchange));
        }
        Ok(Self { name: file.file_name().unwrap_or_default().to_string_lossy().into_owned(), exchanges })
    }

    /// Writes the recording into a folder, under the recording's name.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut text = String::new();
        for (_, exchange) in &self.exchanges {
            text += &serde_json::to_string(exchange)?;
            text.push('\n');
        }
        let file = folder.join(&self.name);
        fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))
    }
}

fn parse(line: &str) -> Result<Exchange> {
    // Each line is parsed alone, so serde's own line number is always 1.
    let exchange: Exchange =
        serde_json::from_str(line).map_err(|error| anyhow!(error.to_string().replace("line 1 column", "column")))?;
    exchange.validate()?;
    Ok(exchange)
}
