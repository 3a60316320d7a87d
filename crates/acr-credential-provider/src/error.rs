//! Why the kubelet gets no answer.

use std::time::Duration;

use http::StatusCode;

use crate::{challenge::ChallengeError, image::RegistryHost, kubelet::RequestError};

/// Why the kubelet gets no answer. No message has a token or a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A flag asks for a feature that only AKS has.
    #[error("{flag} is for identity bindings, which are internal to AKS and not supported")]
    IdentityBindings {
        /// The flag, with its dashes.
        flag: &'static str,
    },
    /// The cloud config cannot be read.
    #[error(transparent)]
    Config(#[from] azure_ccm_config::Error),
    /// The cloud config does not say where the cloud is.
    #[error(transparent)]
    Cloud(#[from] azure_ccm_connect::SettingsError),
    /// The kubelet's request is not usable.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// A ServiceAccount's token came without the annotation that says which identity it stands for.
    #[error("the ServiceAccount needs the annotation {0}, and the kubelet's tokenAttributes must list it")]
    MissingAnnotation(&'static str),
    /// The cloud did not describe itself, or sign-in failed.
    #[error(transparent)]
    Azure(azure_ccm_arm::Error),
    /// A request to the registry got no answer.
    #[error("cannot reach {registry}: {reason}")]
    Unreachable {
        /// The registry that was asked for a token.
        registry: RegistryHost,
        /// What went wrong on the way.
        reason: String,
    },
    /// The registry answered with a status that the step does not expect.
    #[error("{registry} answered {status} to {step}{detail}")]
    Status {
        /// The registry that was asked for a token.
        registry: RegistryHost,
        /// The request's method and path.
        step: &'static str,
        /// The answer's status.
        status: StatusCode,
        /// A colon and the registry's own explanation, or nothing.
        detail: String,
    },
    /// The registry's challenge is malformed, or asks for the token to be sent elsewhere.
    #[error("{registry}: {cause}")]
    Challenge {
        /// The registry that was asked for a token.
        registry: RegistryHost,
        /// What is wrong with the challenge.
        cause: ChallengeError,
    },
    /// The registry accepted the exchange and gave nothing for it.
    #[error("{0} answered without a refresh token")]
    NoRefreshToken(RegistryHost),
    /// The kubelet was about to give up.
    #[error("no credentials within {} s; the kubelet waits only a minute", .0.as_secs())]
    TimedOut(Duration),
    /// Standard input or output failed.
    #[error("cannot talk to the kubelet: {0}")]
    Io(#[from] std::io::Error),
}

impl Error {
    /// Whether asking again at once may succeed. Failures of sign-in count, since instance metadata refuses for a
    /// moment while a VM starts, which is just when a node pulls its first images.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Azure(_) | Self::Unreachable { .. } => true,
            Self::Status { status, .. } => status.is_server_error() || *status == StatusCode::REQUEST_TIMEOUT,
            _ => false,
        }
    }
}
