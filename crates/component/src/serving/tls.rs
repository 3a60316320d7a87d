//! The port's certificate and TLS settings.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite,
    client::danger::HandshakeSignatureValid,
    crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    version::{TLS12, TLS13},
};
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::ServingFlags;
use crate::flags::given;

const RELOAD_PERIOD: Duration = Duration::from_secs(5);

/// Why the TLS flags cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// Only one of the certificate and the key is given.
    #[error("--tls-cert-file and --tls-private-key-file go together")]
    Unpaired,
    /// A file cannot be read.
    #[error("--tls-cert-file, --tls-private-key-file: {} cannot be read as PEM", .0.display())]
    Unreadable(PathBuf),
    /// A name is not that of a cipher suite.
    #[error("--tls-cipher-suites: {0:?} is not the IANA name of a cipher suite")]
    Suite(String),
    /// No certificate could be made.
    #[error("cannot make a self-signed certificate: {0}")]
    SelfSigned(#[from] rcgen::Error),
    /// The certificate does not fit the key, or the like.
    #[error("--tls-cert-file: {0}")]
    Settings(#[from] rustls::Error),
}

pub(super) struct Tls {
    flags: ServingFlags,
    files: Option<(PathBuf, PathBuf)>,
    acceptor: TlsAcceptor,
    loaded: Instant,
}

impl Tls {
    pub(super) fn new(flags: ServingFlags, program: &str) -> Result<Self, TlsError> {
        let in_folder = |folder: &str, extension: &str| Path::new(folder).join(format!("{program}.{extension}"));
        let files = match (given(&flags.tls_cert_file), given(&flags.tls_private_key_file)) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => given(&flags.cert_dir)
                .map(|folder| (in_folder(folder, "crt"), in_folder(folder, "key")))
                .filter(|(file, _)| file.exists()),
            _ => return Err(TlsError::Unpaired),
        };
        Ok(Self { acceptor: acceptor(&flags, files.as_ref())?, flags, files, loaded: Instant::now() })
    }

    pub(super) fn acceptor(&mut self) -> TlsAcceptor {
        if self.files.is_some() && self.loaded.elapsed() > RELOAD_PERIOD {
            self.loaded = Instant::now();
            match acceptor(&self.flags, self.files.as_ref()) {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => tracing::warn!(%error, "The old serving certificate stays in use"),
            }
        }
        self.acceptor.clone()
    }
}

fn acceptor(flags: &ServingFlags, files: Option<&(PathBuf, PathBuf)>) -> Result<TlsAcceptor, TlsError> {
    let (chain, key) = match files {
        Some((certificate, key)) => (
            CertificateDer::pem_file_iter(certificate)
                .and_then(Iterator::collect)
                .map_err(|_| TlsError::Unreadable(certificate.clone()))?,
            PrivateKeyDer::from_pem_file(key).map_err(|_| TlsError::Unreadable(key.clone()))?,
        ),
        None => {
            let made = rcgen::generate_simple_self_signed(["localhost".to_owned(), "127.0.0.1".to_owned()])?;
            (vec![made.cert.der().clone()], made.signing_key.into())
        }
    };
    let named: Vec<_> = flags.tls_cipher_suites.iter().filter(|name| !name.is_empty()).collect();
    if let Some(unknown) = named.iter().find(|name| !is_suite_of_go(name)) {
        return Err(TlsError::Suite(unknown.to_string()));
    }
    let mut provider = aws_lc_rs::default_provider();
    // As in Go, the list does not bear on TLS 1.3. Go also has the ChaCha suites without their last part.
    provider.cipher_suites.retain(|suite| {
        let own = suite.suite().as_str().unwrap_or_default();
        let is_named = named.iter().any(|name| own == *name || own.strip_suffix("_SHA256") == Some(name));
        matches!(suite, SupportedCipherSuite::Tls13(_)) || named.is_empty() || is_named
    });
    let versions: &[_] = if flags.tls_min_version == "VersionTLS13" { &[&TLS13] } else { &[&TLS13, &TLS12] };
    let verifier = Arc::new(KeyPossessionVerifier(provider.signature_verification_algorithms));
    let config = ServerConfig::builder_with_provider(Arc::new(provider)).with_protocol_versions(versions)?;
    Ok(Arc::new(config.with_client_cert_verifier(verifier).with_single_cert(chain, key)?).into())
}

/// Whether the name has the parts of a suite that Go knows. Manifests name old suites that rustls lacks, which are
/// passed over, but a mistyped name must not silently turn TLS 1.2 off.
fn is_suite_of_go(name: &str) -> bool {
    const KEY_EXCHANGES: [&str; 4] = ["TLS_ECDHE_ECDSA_WITH_", "TLS_ECDHE_RSA_WITH_", "TLS_RSA_WITH_", "TLS_"];
    const CIPHERS: [&str; 9] = [
        "AES_128_GCM_SHA256",
        "AES_256_GCM_SHA384",
        "CHACHA20_POLY1305",
        "CHACHA20_POLY1305_SHA256",
        "AES_128_CBC_SHA",
        "AES_128_CBC_SHA256",
        "AES_256_CBC_SHA",
        "3DES_EDE_CBC_SHA",
        "RC4_128_SHA",
    ];
    KEY_EXCHANGES.iter().filter_map(|prefix| name.strip_prefix(prefix)).any(|cipher| CIPHERS.contains(&cipher))
}

/// Checks only that a client holds the key of the certificate that it shows. Whether the certificate is trusted is
/// decided for each request, as Kubernetes does, so that a probe with any certificate reaches the open paths.
#[derive(Debug)]
struct KeyPossessionVerifier(WebPkiSupportedAlgorithms);

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        holder: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        crypto::verify_tls12_signature(message, holder, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        holder: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Signed {
        crypto::verify_tls13_signature(message, holder, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
