//! The part of the config that is needed to sign in, for programs that manage no Azure resources.

use crate::{Cloud, Credential, Environment, Error, Identity, check, declare::Section, document, reader::Reader};

/// The keys about the cloud and the identity. All others are left unread, so they may be missing or unusable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SignInConfig {
    /// Which Azure to call.
    pub cloud: Cloud,
    /// Who signs in.
    pub identity: Identity,
}

impl SignInConfig {
    /// Reads the same forms as [`Config::parse`](crate::Config::parse), with the same arguments.
    pub fn parse(origin: &str, bytes: &[u8], environment: Environment<'_>) -> Result<Self, Error> {
        let invalid = |problems| Error::Invalid { origin: origin.to_owned(), problems };
        let document = document::parse(bytes).map_err(|problem| invalid(vec![problem]))?;

        let mut reader = Reader::default();
        let config = reader.object(&document.root, |fields, reader| {
            let config =
                Self { cloud: Cloud::read_fields(fields, reader), identity: Identity::read_fields(fields, reader) };
            fields.ignore_the_rest();
            config
        });
        let Some(mut config) = config else {
            return Err(invalid(reader.finish().errors));
        };
        config.cloud.apply(environment);
        config.identity.apply(environment);
        check::cloud(&config.cloud, &mut reader);
        let is_application =
            matches!(config.identity.credential(), Some(Credential::Secret(_) | Credential::Certificate { .. }));
        if is_application && config.identity.client_id.is_none() {
            reader.error("aadClientId", "a client secret or certificate needs it");
        }

        let errors = reader.finish().errors;
        if errors.is_empty() { Ok(config) } else { Err(invalid(errors)) }
    }
}
