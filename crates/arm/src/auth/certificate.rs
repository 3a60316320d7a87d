//! The signed assertion with which a certificate signs in.

use aws_lc_rs::{digest, rand::SystemRandom, signature};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use p12_keystore::{KeyStore, Pkcs12ImportPolicy};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::json;

use super::flows::unix_time;

#[derive(Debug, thiserror::Error)]
pub(super) enum CertificateError {
    #[error("not PEM, and not PKCS#12 that this password opens")]
    Unreadable,
    #[error("holds no private key that can be read; one in PEM must not be encrypted")]
    NoKey,
    #[error("the private key is not RSA of 2048 bits or more")]
    NotRsa,
    #[error("holds no certificate for its private key")]
    NoCertificate,
}

/// A JWT for `token_url`, with the chain in `x5c`. RS256 is the one algorithm that Entra ID and AD FS both take.
pub(super) fn assertion(
    file: &[u8],
    password: &str,
    client_id: &str,
    token_url: &str,
) -> Result<String, CertificateError> {
    let (key, mut chain) = match PrivateKeyDer::from_pem_slice(file) {
        Ok(key) => (key.secret_der().to_vec(), pem_certificates(file)),
        Err(_) if !pem_certificates(file).is_empty() => return Err(CertificateError::NoKey),
        Err(_) => pkcs12(file, password)?,
    };
    let key = signature::RsaKeyPair::from_pkcs8(&key).or_else(|_| signature::RsaKeyPair::from_der(&key));
    let key = key.map_err(|_| CertificateError::NotRsa)?;

    // The key's own certificate goes first, wherever the file has it.
    let public_key = signature::KeyPair::public_key(&key).as_ref();
    let leaf = chain.iter().position(|der| certifies(der, public_key)).ok_or(CertificateError::NoCertificate)?;
    chain[..=leaf].rotate_right(1);

    let header = json!({
        "alg": "RS256",
        "typ": "JWT",
        "x5t": BASE64_URL_SAFE_NO_PAD.encode(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &chain[0])),
        "x5c": chain.iter().map(|certificate| BASE64_STANDARD.encode(certificate)).collect::<Vec<_>>(),
    });
    let now = unix_time();
    let id = uuid::Uuid::new_v4().to_string();
    let claims = json!({"aud": token_url, "iss": client_id, "sub": client_id, "jti": id, "nbf": now, "exp": now + 600});
    let message = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");

    let mut signed = vec![0; key.public_modulus_len()];
    let signing = key.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), message.as_bytes(), &mut signed);
    signing.map_err(|_| CertificateError::NotRsa)?;
    Ok(format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signed)))
}

type KeyAndChain = (Vec<u8>, Vec<Vec<u8>>);

fn certifies(certificate: &[u8], public_key: &[u8]) -> bool {
    x509_parser::parse_x509_certificate(certificate)
        .is_ok_and(|(_, certificate)| *certificate.public_key().subject_public_key.data == *public_key)
}

fn pem_certificates(file: &[u8]) -> Vec<Vec<u8>> {
    CertificateDer::pem_slice_iter(file).flatten().map(|der| der.to_vec()).collect()
}

fn pkcs12(file: &[u8], password: &str) -> Result<KeyAndChain, CertificateError> {
    let store =
        KeyStore::from_pkcs12(file, password, Pkcs12ImportPolicy::Relaxed).map_err(|_| CertificateError::Unreadable)?;
    let (_, entry) = store.private_key_chain().ok_or(CertificateError::NoKey)?;
    Ok((entry.key().as_der().to_vec(), entry.certs().iter().map(|certificate| certificate.as_der().to_vec()).collect()))
}
