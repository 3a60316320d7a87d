//! Where a cloud's services are.

use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use url::{Host, Url};

use crate::{Error, Result, Transport};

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
}

/// The addresses of one cloud.
#[derive(Clone, Debug)]
pub struct Endpoints {
    pub(crate) resource_manager: Url,
    pub(crate) authority: Url,
    pub(crate) audience: String,
}

impl Endpoints {
    /// The endpoints with these URLs, which must be HTTPS unless they are on loopback.
    pub fn new(resource_manager: &str, authority: &str, audience: &str) -> Result<Self> {
        Ok(Self {
            resource_manager: secure_url(resource_manager)?,
            authority: secure_url(authority)?,
            audience: audience.to_owned(),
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

    /// The endpoints in an Azure Stack environment file.
    pub fn from_environment_file(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct File {
            resource_manager_endpoint: String,
            active_directory_endpoint: String,
            token_audience: Option<String>,
        }
        let (text, _, _) = encoding_rs::UTF_8.decode(json);
        let file: File = serde_json::from_str(&text).map_err(|error| Error::Invalid(error.to_string().into()))?;
        let audience = file.token_audience.as_ref().unwrap_or(&file.resource_manager_endpoint);
        Self::new(&file.resource_manager_endpoint, &file.active_directory_endpoint, audience)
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
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Authentication {
    login_endpoint: String,
    audiences: Vec<String>,
}

pub(crate) async fn discover(transport: &Transport, url: &str, name: Option<&str>) -> Result<Endpoints> {
    let mut address = with_segments(&secure_url(url)?, ["metadata", "endpoints"]);
    address.set_query(Some("api-version=2019-05-01"));
    let unavailable = |why: &dyn std::fmt::Display| Error::Unavailable(format!("{address}: {why}").into());

    let request = http::Request::get(address.as_str()).body(Bytes::new()).map_err(|error| unavailable(&error))?;
    let answer = transport.send(request, Duration::from_secs(20)).await.map_err(|error| unavailable(&error))?;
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
    Endpoints::new(resource_manager, &cloud.authentication.login_endpoint, audience)
}
