//! Reads and checks the cloud config (`azure.json`) into plain typed data with every default applied.
//!
//! This crate knows nothing of Kubernetes clients or of how Azure is called.
//!
//! ```text
//! bytes -> document (encodings, comments) -> tree (bounded, with lines) -> sections (keys declared once) -> checks
//! ```
//!
//! No message quotes a value from the file, since any of them may be a misplaced secret.

#[macro_use]
mod declare;

mod autoscaler;
mod check;
mod cloud;
mod document;
mod load_balancer;
mod problem;
mod reader;
mod requests;
mod resources;
mod selector;
mod sign_in;
mod tags;
mod tree;
mod value;

use std::{fs::File, io::Read, path::Path};

pub use crate::{
    autoscaler::{Autoscaler, Parameters},
    cloud::{AuxiliaryTokenProvider, Cloud, CloudName, ConfigType, Credential, Identity, ManagedIdentity},
    declare::{Key, KeyGroup},
    load_balancer::{
        LoadBalancer, LoadBalancerEntry, LoadBalancerSku, PoolType, PreconfiguredPools, ProbeMode, Routes,
    },
    problem::{Error, Problem},
    requests::{Backoff, Caches, Ceiling, ClientRateLimits, Rate, RateLimit},
    resources::{Nodes, Resources, VmType},
    selector::{LabelSelector, Operator, Requirement},
    sign_in::SignInConfig,
    value::Verbatim,
};
use crate::{declare::Section, reader::Reader};

/// The largest config that is read, in bytes.
pub const MAX_SIZE: usize = 1 << 20;

macro_rules! config {
    ($($field:ident: $section:ident, $title:literal;)*) => {
        /// The cloud config. The file is flat; the sections only group its keys by subject.
        #[derive(Clone, Debug, Default)]
        #[non_exhaustive]
        pub struct Config {
            $(#[doc = $title] pub $field: $section,)*
        }

        impl Config {
            /// Every top-level key, by subject.
            pub fn keys() -> Vec<KeyGroup> {
                vec![$(KeyGroup { title: $title, keys: $section::keys() },)*]
            }

            fn read_sections(fields: &mut reader::Fields<'_>, reader: &mut Reader) -> Self {
                Self { $($field: $section::read_fields(fields, reader),)* }
            }
        }
    };
}

config! {
    cloud: Cloud, "Cloud";
    identity: Identity, "Identity";
    resources: Resources, "Resources";
    nodes: Nodes, "Nodes";
    load_balancer: LoadBalancer, "Load balancers";
    routes: Routes, "Routes";
    autoscaler: Autoscaler, "Autoscaler";
    caches: Caches, "Caches";
    backoff: Backoff, "Retries";
    rate_limit: RateLimit, "Rate limits";
    client_rate_limits: ClientRateLimits, "Rate limits by kind of resource";
}

/// A usable config, and what its author should hear about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The config, with every default applied.
    pub config: Config,
    /// Unknown keys and other oddities that did not stop the reading.
    pub warnings: Vec<Problem>,
}

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The [`Environment`] of this process.
pub fn process_environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

impl Config {
    /// Reads the file at `path`, under the variables of this process.
    pub fn load(path: &Path) -> Result<Loaded, Error> {
        Self::parse(&path.display().to_string(), &read_file(path)?, &process_environment)
    }

    /// Reads a config in JSON or YAML. `origin` names it in messages; variables of `environment` beat its keys.
    pub fn parse(origin: &str, bytes: &[u8], environment: Environment<'_>) -> Result<Loaded, Error> {
        let invalid = |problems| Error::Invalid { origin: origin.to_owned(), problems };
        let document = document::parse(bytes).map_err(|problem| invalid(vec![problem]))?;

        let mut reader = Reader::default();
        if let Some(line) = document.ignored_from {
            reader.warn_at(line, "a second YAML document begins here, and all its keys are ignored");
        }
        let Some(mut config) = reader.object(&document.root, Self::read_sections) else {
            return Err(invalid(reader.finish().errors));
        };
        config.cloud.apply(environment);
        config.identity.apply(environment);
        config.resources.apply_fallbacks();
        check::check(&config, &mut reader);

        let problems = reader.finish();
        if problems.errors.is_empty() {
            return Ok(Loaded { config, warnings: problems.warnings });
        }
        // A misspelt key is often why another is missing.
        Err(invalid(problems.errors.into_iter().chain(problems.warnings).collect()))
    }

    /// The keys of the objects that top-level keys hold.
    pub fn nested_keys() -> Vec<KeyGroup> {
        vec![
            KeyGroup { title: "auxiliaryTokenProvider", keys: AuxiliaryTokenProvider::keys() },
            KeyGroup { title: "multipleStandardLoadBalancerConfigurations", keys: LoadBalancerEntry::keys() },
        ]
    }

    /// The ceiling for one kind of resource, given its member of [`Config::client_rate_limits`].
    pub fn ceiling(&self, client: Option<&RateLimit>) -> Ceiling {
        self.rate_limit.ceiling(client)
    }
}

/// Reads a config file's bytes, stopping just past [`MAX_SIZE`] so that [`Config::parse`] can refuse it.
pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_SIZE as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::Unreadable { origin: path.display().to_string(), cause })?;
    Ok(bytes)
}
