//! The config reader, through its public interface.
#![cfg(test)]

mod bad_input;
mod forms;
mod meaning;
mod slips;
mod tags;

use azure_ccm_config::{Config, Loaded};

const REQUIRED: &str = "subscriptionId: sub\nresourceGroup: rg\nlocation: westeurope\n";

fn read(bytes: impl AsRef<[u8]>) -> Loaded {
    Config::parse("azure.json", bytes.as_ref(), &|_| None).unwrap_or_else(|error| panic!("{error}"))
}

/// Reads YAML that follows the three lines of required keys.
fn read_with(yaml: &str) -> Loaded {
    read(format!("{REQUIRED}{yaml}"))
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    Config::parse("azure.json", bytes.as_ref(), &|_| None).unwrap_err().to_string()
}

fn warnings(loaded: &Loaded) -> Vec<String> {
    loaded.warnings.iter().map(|warning| warning.describe("azure.json")).collect()
}
