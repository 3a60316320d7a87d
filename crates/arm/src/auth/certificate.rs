//! The signed assertion with which a certificate signs in.

use aws_lc_rs::{digest, rand::SystemRandom, signature};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use p12_keystore::{KeyStore, Pkcs12ImportPolicy};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::json;

use super::flows::unix_time;

#[derive(Debug, thiserror::Error)]
pub(super) enum Unusable {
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
pub(super) fn assertion(file: &[u8], password: &str, client_id: &str, token_url: &str) -> Result<String, Unusable> {
    let (key, mut chain) =
        if file.windows(10).any(|text| text == b"-----BEGIN") { pem(file) } else { pkcs12(file, password) }?;
    let key = signature::RsaKeyPair::from_pkcs8(&key).or_else(|_| signature::RsaKeyPair::from_der(&key));
    let key = key.map_err(|_| Unusable::NotRsa)?;

    let public = signature::KeyPair::public_key(&key).as_ref();
    let leaf = chain.iter().position(|certificate| certificate.windows(public.len()).any(|bytes| bytes == public));
    chain[..=leaf.ok_or(Unusable::NoCertificate)?].rotate_right(1);

    let header = json!({
        "alg": "RS256",
        "typ": "JWT",
        "x5t": BASE64_URL_SAFE_NO_PAD.encode(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &chain[0])),
        "x5c": chain.iter().map(|certificate| BASE64_STANDARD.encode(certificate)).collect::<Vec<_>>(),
    });
    let (now, id) = (unix_time(), uuid::Uuid::new_v4().to_string());
    let claims = json!({"aud": token_url, "iss": client_id, "sub": client_id, "jti": id, "nbf": now, "exp": now + 600});
    let message = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");

    let mut signed = vec![0; key.public_modulus_len()];
    let signing = key.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), message.as_bytes(), &mut signed);
    signing.map_err(|_| Unusable::NotRsa)?;
    Ok(format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signed)))
}

type KeyAndChain = (Vec<u8>, Vec<Vec<u8>>);

fn pem(file: &[u8]) -> Result<KeyAndChain, Unusable> {
    let key = PrivateKeyDer::from_pem_slice(file).map_err(|_| Unusable::NoKey)?;
    Ok((key.secret_der().to_vec(), CertificateDer::pem_slice_iter(file).flatten().map(|der| der.to_vec()).collect()))
}

fn pkcs12(file: &[u8], password: &str) -> Result<KeyAndChain, Unusable> {
    let store = KeyStore::from_pkcs12(file, password, Pkcs12ImportPolicy::Relaxed).map_err(|_| Unusable::Unreadable)?;
    let (_, entry) = store.private_key_chain().ok_or(Unusable::NoKey)?;
    Ok((entry.key().as_der().to_vec(), entry.certs().iter().map(|certificate| certificate.as_der().to_vec()).collect()))
}
