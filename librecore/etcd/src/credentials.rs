//! How to prove oneself to etcd, and to trust it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use recore_common::{Error, Result, error, require};
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

const CA: &str = "RECORE_ETCD_CA";
const CERTIFICATE: &str = "RECORE_ETCD_CERTIFICATE";
const KEY: &str = "RECORE_ETCD_KEY";
const USER: &str = "RECORE_ETCD_USER";
const PASSWORD: &str = "RECORE_ETCD_PASSWORD";
const PASSWORD_FILE: &str = "RECORE_ETCD_PASSWORD_FILE";

/// Its files are read for each connection, so they can be replaced.
#[derive(Clone)]
pub struct Credentials {
    ca: Option<PathBuf>,
    /// A certificate, and its key.
    identity: Option<(PathBuf, PathBuf)>,
    user: Option<String>,
    password: Option<String>,
    password_file: Option<PathBuf>,
}

impl Credentials {
    pub fn from_environment() -> Result<Self> {
        let text = |name| env::var(name).ok().filter(|it| !it.is_empty());
        let [ca, certificate, key, password_file] =
            [CA, CERTIFICATE, KEY, PASSWORD_FILE].map(|name| text(name).map(PathBuf::from));
        let (user, password) = (text(USER), text(PASSWORD));
        require!(certificate.is_some() == key.is_some(), "set {CERTIFICATE} and {KEY} together");
        require!(ca.is_some() || key.is_none(), "{CERTIFICATE} needs {CA}, which turns TLS on");
        let passwords = usize::from(password.is_some()) + usize::from(password_file.is_some());
        require!(
            passwords == usize::from(user.is_some()),
            "set {USER} with one of {PASSWORD} and {PASSWORD_FILE}"
        );
        let this = Self { ca, identity: certificate.zip(key), user, password, password_file };
        this.tls().and(this.login()).map(|_| this)
    }

    /// A user's name and password.
    pub(crate) fn login(&self) -> Result<Option<(String, String)>> {
        let from_file = self.password_file.as_deref().map(read).transpose()?;
        let from_file = from_file.map(|text| text.trim_end_matches(['\r', '\n']).into());
        Ok(self.user.clone().zip(from_file.or(self.password.clone())))
    }

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    pub(crate) fn tls(&self) -> Result<Option<Arc<ClientConfig>>> {
        let Some(ca) = &self.ca else { return Ok(None) };
        let mut roots = RootCertStore::empty();
        for certificate in read_pem(ca, "certificate")? {
            roots.add(certificate).map_err(|cause| unusable(ca, cause))?;
        }
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has them");
        let builder = builder.with_root_certificates(roots);
        let mut config = match &self.identity {
            Some((chain, key)) => builder
                .with_client_auth_cert(
                    read_pem(chain, "certificate")?,
                    read_pem(key, "unencrypted private key")?.remove(0),
                )
                .map_err(|cause| unusable(key, cause))?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Some(config.into()))
    }

    /// What a refusal may mean.
    pub(crate) fn hint(&self) -> String {
        match self.user {
            Some(_) => format!("check {USER}, its password, and its role"),
            None => format!("set {USER} and {PASSWORD}"),
        }
    }

    /// What a connection that ends at once may mean.
    pub(crate) fn tls_hint(&self) -> String {
        match (&self.ca, &self.identity) {
            (None, _) => format!("if it uses TLS, set {CA}"),
            (_, None) => format!("if it asks for a certificate, set {CERTIFICATE} and {KEY}"),
            _ => format!("it may have refused {CERTIFICATE}"),
        }
    }
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).map(|text| text.replace('\u{feff}', "")).map_err(|cause| unusable(path, cause))
}

/// At least one. The parser's own errors quote the file, which may be a secret.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>> {
    let items = T::pem_slice_iter(read(path)?.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    items.filter(|it| !it.is_empty()).ok_or_else(|| unusable(path, format!("it holds no {what} in PEM")))
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(InvalidArgument, "cannot use {} for etcd: {cause}", path.display())
}
