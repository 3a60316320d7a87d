//! Where a cloud's services are.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use serde::Deserialize;
use url::{Host, Url};

use crate::{EnvironmentFile, Error, Result, Transport};

/// Which Azure to call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Cloud {
    /// A cloud whose endpoints are known.
    Known(Endpoints),
    /// A cloud that describes itself at `<url>/metadata/endpoints`. It is asked at the first call, and until it answers.
    Described {
        /// The URL of the cloud's ARM.
        url: String,
        /// The cloud to take from the description; the first if `None`.
        name: Option<String>,
    },
    /// A cloud that describes itself, with an environment file that overrides some of the description.
    DescribedWithFile {
        /// The URL of the cloud's ARM.
        url: String,
        /// The cloud to take from the description; the first if `None`.
        name: Option<String>,
        /// Endpoints that take the place of the cloud's own.
        file: EnvironmentFile,
    },
}

impl Cloud {
    /// The cloud's endpoints. Unless they are known, each call asks the cloud for them.
    pub async fn endpoints(&self, transport: &Transport) -> Result<Endpoints> {
        match self {
            Self::Known(endpoints) => Ok(endpoints.clone()),
            Self::Described { url, name } => discover(transport, url, name.as_deref()).await,
            Self::DescribedWithFile { url, name, file } => file.apply(discover(transport, url, name.as_deref()).await?),
        }
    }
}

/// The addresses of one cloud.
#[derive(Clone, Debug)]
pub struct Endpoints {
    pub(crate) resource_manager: Url,
    pub(crate) authority: Url,
    pub(crate) audience: String,
    pub(crate) registry_domain: Option<String>,
}

impl Endpoints {
    /// The endpoints with these URLs, which must be HTTPS unless they are on loopback.
    pub fn new(resource_manager: &str, authority: &str, audience: &str) -> Result<Self> {
        Ok(Self {
            resource_manager: secure_url(resource_manager)?,
            authority: secure_url(authority)?,
            audience: audience.to_owned(),
            registry_domain: None,
        })
    }

    /// Global Azure.
    pub fn public() -> Result<Self> {
        Self::new(
            "https://management.azure.com",
            "https://login.microsoftonline.com",
            "https://management.core.windows.net/",
        )
    }

    /// Azure in China.
    pub fn china() -> Result<Self> {
        let audience = "https://management.core.chinacloudapi.cn/";
        Self::new("https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn", audience)
    }

    /// Azure Government.
    pub fn us_government() -> Result<Self> {
        let audience = "https://management.core.usgovcloudapi.net/";
        Self::new("https://management.usgovcloudapi.net", "https://login.microsoftonline.us", audience)
    }

    /// The domain of the cloud's container registries, if its description or environment file gives one.
    pub fn registry_domain(&self) -> Option<&str> {
        self.registry_domain.as_deref()
    }

    /// The domain of the cloud's key vaults.
    pub(crate) fn vault_domain(&self) -> String {
        match self.resource_manager.host_str().unwrap_or_default() {
            "management.azure.com" => "vault.azure.net".into(),
            "management.chinacloudapi.cn" => "vault.azure.cn".into(),
            host => format!("vault.{}", host.trim_start_matches("management.")),
        }
    }
}

/// Parses a URL to which tokens or secrets will be sent: HTTPS, or HTTP on loopback.
pub(crate) fn secure_url(text: &str) -> Result<Url> {
    let is_loopback = |url: &Url| match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url));
    url.ok_or_else(|| Error::Invalid(format!("{text:?} is not an https URL").into()))
}

pub(crate) fn with_segments<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Descriptions {
    Many(Vec<Description>),
    One(Description),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Description {
    name: String,
    resource_manager: Option<String>,
    authentication: Authentication,
    suffixes: Suffixes,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Suffixes {
    acr_login_server: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Authentication {
    login_endpoint: String,
    audiences: Vec<String>,
}

async fn discover(transport: &Transport, url: &str, name: Option<&str>) -> Result<Endpoints> {
    let address = with_segments(&secure_url(url)?, ["metadata", "endpoints"]);
    let unavailable = |why: &dyn std::fmt::Display| Error::Unavailable(format!("{address}: {why}").into());

    let ask = async |api_version: &str| {
        let request = http::Request::get(format!("{address}?api-version={api_version}"));
        let request = request.body(Bytes::new()).map_err(|error| unavailable(&error))?;
        transport.send(request, Duration::from_secs(20)).await.map_err(|error| unavailable(&error))
    };
    // Upstream asks every cloud for the first version. Azure Stack Hub documents only the second.
    let mut answer = ask("2019-05-01").await?;
    if matches!(answer.status(), StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND) {
        answer = ask("1.0").await?;
    }
    if !answer.status().is_success() {
        return Err(unavailable(&answer.status()));
    }
    let described = match serde_json::from_slice(answer.body()).map_err(|error| unavailable(&error))? {
        Descriptions::Many(all) => all,
        Descriptions::One(one) => vec![one],
    };
    // Azure calls itself AzureCloud where configs say AzurePublicCloud, and so on.
    let normalise = |name: &str| name.to_ascii_lowercase().replace("public", "").replace("cloud", "");
    let named = described.iter().find(|cloud| name.is_none_or(|name| normalise(name) == normalise(&cloud.name)));
    let cloud = match (named, described.as_slice()) {
        (Some(cloud), _) | (None, [cloud]) => cloud,
        _ => return Err(Error::Invalid(format!("{address} describes no cloud named {name:?}").into())),
    };
    let resource_manager = cloud.resource_manager.as_deref().filter(|given| !given.is_empty()).unwrap_or(url);
    let audience = cloud.authentication.audiences.first().map_or(resource_manager, String::as_str);
    let mut endpoints = Endpoints::new(resource_manager, &cloud.authentication.login_endpoint, audience)?;
    endpoints.registry_domain.clone_from(&cloud.suffixes.acr_login_server);
    Ok(endpoints)
}
