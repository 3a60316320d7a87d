//! The address of the metadata service.

use std::fmt;
use std::str::FromStr;

use url::Url;

/// Where the metadata service listens: a plain HTTP origin.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(String);

/// Text that is not an [`Endpoint`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected http://HOST or http://HOST:PORT")]
#[non_exhaustive]
pub struct EndpointError;

impl Endpoint {
    /// The address of the service on every Azure VM.
    pub const AZURE: &str = "http://169.254.169.254";
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let url = Url::parse(text).map_err(|_| EndpointError)?;
        let origin = url.origin().ascii_serialization();
        let is_bare = url.as_str().strip_suffix('/') == Some(&origin);
        if url.scheme() == "http" && is_bare { Ok(Self(origin)) } else { Err(EndpointError) }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
