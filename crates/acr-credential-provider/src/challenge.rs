//! The `WWW-Authenticate` header with which a registry says where to get a token.

use url::Url;

use crate::image::RegistryHost;

/// A challenge whose realm is the registry's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Challenge {
    /// Where an Entra token is exchanged for the registry's refresh token.
    pub exchange_url: Url,
    /// The registry's name for itself, which the exchange repeats.
    pub service: String,
}

/// Why a challenge is not followed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChallengeError {
    /// The header is missing or malformed, or does not have exactly one challenge of the scheme `Bearer`.
    #[error("the answer does not have exactly one Bearer challenge")]
    NoBearerChallenge,
    /// A parameter is missing, empty or repeated.
    #[error("the challenge does not have exactly one {0}")]
    Parameter(&'static str),
    /// The realm is not HTTPS, or is on another host or port.
    #[error("the challenge's realm is not an https URL of this registry, so no token is sent to it")]
    ForeignRealm,
}

impl Challenge {
    /// Reads the header that `registry` answered with.
    pub fn parse(header: &str, registry: &RegistryHost) -> Result<Self, ChallengeError> {
        let mut challenges = http_auth::parse_challenges(header).map_err(|_| ChallengeError::NoBearerChallenge)?;
        challenges.retain(|challenge| challenge.scheme.eq_ignore_ascii_case("Bearer"));
        let [bearer] = &challenges[..] else {
            return Err(ChallengeError::NoBearerChallenge);
        };
        let realm = Url::parse(&parameter(bearer, "realm")?).map_err(|_| ChallengeError::ForeignRealm)?;
        if !is_own_realm(&realm, registry) {
            return Err(ChallengeError::ForeignRealm);
        }
        let exchange_url = realm.join("/oauth2/exchange").map_err(|_| ChallengeError::ForeignRealm)?;
        Ok(Self { exchange_url, service: parameter(bearer, "service")? })
    }
}

fn parameter(challenge: &http_auth::ChallengeRef<'_>, name: &'static str) -> Result<String, ChallengeError> {
    let mut values = challenge.params.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
    match (values.next(), values.next()) {
        (Some((_, value)), None) if value.unescaped_len() > 0 => Ok(value.to_unescaped()),
        _ => Err(ChallengeError::Parameter(name)),
    }
}

/// The Entra token is good for every registry that the identity may pull from, so only the registry that was asked gets
/// it. Azure does not say whether a regional endpoint names itself or its global endpoint, so both count.
fn is_own_realm(realm: &Url, registry: &RegistryHost) -> bool {
    let Some(host) = realm.domain() else {
        return false;
    };
    let is_same_registry = host == registry.name() || registry.global_name().is_some_and(|global| global == host);
    let has_user = !realm.username().is_empty() || realm.password().is_some();
    realm.scheme() == "https" && is_same_registry && realm.port_or_known_default() == Some(registry.port()) && !has_user
}
