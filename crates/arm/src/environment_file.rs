//! The file in `AZURE_ENVIRONMENT_FILEPATH`, with which an installer describes an Azure Stack Hub.

use serde::Deserialize;

use crate::{Cloud, Endpoints, Error, Result, cloud::secure_url};

/// The keys of an environment file that matter here. A key that is missing or empty is left to the cloud's own description.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvironmentFile {
    resource_manager_endpoint: Option<String>,
    active_directory_endpoint: Option<String>,
    token_audience: Option<String>,
    #[serde(rename = "containerRegistryDNSSuffix")]
    container_registry_dns_suffix: Option<String>,
}

impl EnvironmentFile {
    /// Reads the file's JSON.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let (text, _, _) = encoding_rs::UTF_8.decode(json);
        let mut file: Self = serde_json::from_str(&text).map_err(|error| Error::Invalid(error.to_string().into()))?;
        for value in [
            &mut file.resource_manager_endpoint,
            &mut file.active_directory_endpoint,
            &mut file.token_audience,
            &mut file.container_registry_dns_suffix,
        ] {
            value.take_if(|value| value.is_empty());
        }
        Ok(file)
    }

    /// The cloud that the file describes. If the file is not complete, the rest is asked of the ARM at `configured_url`, or
    /// else of the ARM that the file names. `name` picks among the clouds that the answer describes.
    pub fn into_cloud(self, configured_url: Option<&str>, name: Option<&str>) -> Result<Cloud> {
        let urls =
            [self.resource_manager_endpoint.as_deref(), self.active_directory_endpoint.as_deref(), configured_url];
        for url in urls.into_iter().flatten() {
            secure_url(url)?;
        }
        if let (Some(resource_manager), Some(authority), Some(audience)) =
            (&self.resource_manager_endpoint, &self.active_directory_endpoint, &self.token_audience)
        {
            return Ok(Cloud::Known(self.apply(Endpoints::new(resource_manager, authority, audience)?)?));
        }
        let Some(url) = configured_url.or(self.resource_manager_endpoint.as_deref()) else {
            return Err(Error::Invalid("neither the file nor the cloud config has resourceManagerEndpoint".into()));
        };
        Ok(Cloud::DescribedWithFile { url: url.to_owned(), name: name.map(Into::into), file: self })
    }

    /// Replaces those of `endpoints` that the file has.
    pub(crate) fn apply(&self, mut endpoints: Endpoints) -> Result<Endpoints> {
        if let Some(url) = &self.resource_manager_endpoint {
            endpoints.resource_manager = secure_url(url)?;
        }
        if let Some(url) = &self.active_directory_endpoint {
            endpoints.authority = secure_url(url)?;
        }
        if let Some(audience) = &self.token_audience {
            endpoints.audience.clone_from(audience);
        }
        if let Some(domain) = &self.container_registry_dns_suffix {
            endpoints.registry_domain = Some(domain.clone());
        }
        Ok(endpoints)
    }
}
