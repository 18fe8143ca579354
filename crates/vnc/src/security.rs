//! What protects a server, read from the user's files.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::password::Password;
use crate::{Error, Options, TlsFiles};

const MAX_FILE_SIZE: u64 = 1 << 20;

pub struct Security {
    pub tls: Option<Arc<ServerConfig>>,
    pub password: Option<Password>,
}

impl Security {
    pub fn load(options: &Options) -> Result<Self, Error> {
        let missing = match (&options.tls, &options.password_file) {
            (None, None) => Some("a TLS certificate, its key and a password file"),
            (None, Some(_)) => Some("a TLS certificate and its key as well as the password"),
            (Some(_), None) => Some("a password file as well as TLS"),
            (Some(_), Some(_)) => None,
        };
        if let Some(missing) = missing.filter(|_| !options.address.is_local()) {
            let address = options.address.clone();
            return Err(Error::Unprotected { address, missing });
        }
        let tls = options.tls.as_ref().map(load_tls).transpose()?;
        let password = (options.password_file.as_deref())
            .map(|path| load_password(path, tls.is_some()))
            .transpose()?;
        Ok(Self { tls, password })
    }
}

fn load_password(path: &Path, has_tls: bool) -> Result<Password, Error> {
    load("password file", path, |text| {
        let password = Password::new(text)?;
        if !has_tls && !password.fits_challenge() {
            return Err("without TLS, VNC checks only 8 bytes of a password; \
                        add a TLS certificate and key, or shorten the password"
                .into());
        }
        Ok(password)
    })
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far lighter to build than AWS-LC"
)]
fn load_tls(files: &TlsFiles) -> Result<Arc<ServerConfig>, Error> {
    let chain = load("certificate", &files.certificate, |text| {
        CertificateDer::pem_slice_iter(text.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|chain| !chain.is_empty())
            .ok_or("it has no whole `BEGIN CERTIFICATE` block; give a PEM certificate".into())
    })?;
    load("key", &files.key, |text| {
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|_| {
            "it has no PEM private key without a passphrase; `openssl pkey` removes a passphrase"
        })?;
        ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key))
            .map(|mut config| {
                // No viewer resumes a session, and some take a ticket for a failed read.
                config.send_tls13_tickets = 0;
                Arc::new(config)
            })
            .map_err(|error| {
                format!(
                    "{error}; give the key (RSA of 2048 bits or more, P-256, P-384 or Ed25519) \
                     of the first certificate in {}, which must be X.509 version 3",
                    files.certificate.display()
                )
            })
    })
}

fn load<T>(
    role: &'static str,
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, Error> {
    read_text(path)
        .and_then(|text| parse(&text))
        .map_err(|problem| Error::File {
            role,
            path: path.into(),
            problem,
        })
}

fn read_text(path: &Path) -> Result<String, String> {
    let bytes = stent_host::read_at_most(path, MAX_FILE_SIZE)
        .map_err(|error| format!("{error}; check the path and its permissions"))?;
    stent_host::text::decode(&bytes).map_err(|_| {
        "it is not text; save it as plain UTF-8 (PEM, for a certificate or key)".into()
    })
}
