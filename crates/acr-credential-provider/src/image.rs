//! The registry that an image's name points to.

use std::fmt;

/// The domains of ACR in the public and the national clouds.
pub(crate) const ACR_DOMAINS: [&str; 4] = ["azurecr.io", "azurecr.cn", "azurecr.de", "azurecr.us"];

const MAX_NAME_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;
const HTTPS_PORT: u16 = 443;

/// A registry's DNS name, in lower case, and its port if one is given. The name has only letters, digits, hyphens and
/// dots, so it means the same in a URL and in one of the kubelet's patterns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegistryHost {
    name: String,
    port: Option<u16>,
}

impl RegistryHost {
    /// The host with which `image` begins. `None` if the name begins with anything else, as those on Docker Hub may.
    pub fn of_image(image: &str) -> Option<Self> {
        let authority = image.split('/').next()?;
        let (name, port) = match authority.split_once(':') {
            Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => (name, Some(port.parse().ok()?)),
            Some(_) => return None,
            None => (authority, None),
        };
        let is_dns_name = name.contains('.') && name.len() <= MAX_NAME_LENGTH && name.split('.').all(is_label);
        is_dns_name.then(|| Self { name: name.to_ascii_lowercase(), port })
    }

    /// The DNS name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The port at which the registry is reached.
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(HTTPS_PORT)
    }

    /// Whether the host is below one of ACR's domains, or below `cloud_domain`, which may begin with a dot.
    pub fn is_acr(&self, cloud_domain: Option<&str>) -> bool {
        ACR_DOMAINS.into_iter().chain(cloud_domain).any(|domain| self.labels_before(domain).is_some())
    }

    /// Whether one of the kubelet's patterns `*.DOMAIN` for [`ACR_DOMAINS`] matches. Its `*` spans one label.
    pub(crate) fn matches_acr_pattern(&self) -> bool {
        let has_one_label = |domain| self.labels_before(domain).is_some_and(|labels| !labels.contains('.'));
        self.port.is_none() && ACR_DOMAINS.into_iter().any(has_one_label)
    }

    /// For the regional endpoint `NAME.REGION.geo.DOMAIN`, the same registry's global endpoint `NAME.DOMAIN`.
    pub fn global_name(&self) -> Option<String> {
        match self.name.splitn(4, '.').collect::<Vec<_>>()[..] {
            [registry, _region, "geo", domain] if ACR_DOMAINS.contains(&domain) => Some(format!("{registry}.{domain}")),
            _ => None,
        }
    }

    /// The labels before `domain`, if the name ends in all of the domain's labels and has more.
    fn labels_before(&self, domain: &str) -> Option<&str> {
        let domain = domain.trim_start_matches('.').to_ascii_lowercase();
        self.name.strip_suffix(&domain)?.strip_suffix('.')
    }
}

fn is_label(label: &str) -> bool {
    (1..=MAX_LABEL_LENGTH).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

impl fmt::Display for RegistryHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => write!(f, "{}:{port}", self.name),
            None => f.write_str(&self.name),
        }
    }
}
