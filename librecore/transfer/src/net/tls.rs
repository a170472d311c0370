//! TLS for channels: its settings, its files, and what its failures mean.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use recore_common::{Error, Result, error, require};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection};
use serde::Deserialize;

/// The `tls` object of an endpoint's options.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    ca: Option<PathBuf>,
    name: Option<String>,
}

impl Settings {
    /// The files that go together: the certificate with its key, and the authorities.
    pub fn groups(&self) -> [Vec<&Path>; 2] {
        let own = [&self.certificate, &self.key].into_iter().filter_map(Option::as_deref);
        [own.collect(), Vec::from_iter(self.ca.as_deref())]
    }
}

/// A file's bytes, or why it could not be read.
type Bytes = Result<Vec<u8>, String>;

/// The roles that the settings allow.
pub struct Tls {
    listener: Option<Arc<ServerConfig>>,
    client: Option<Arc<ClientConfig>>,
    name: Option<ServerName<'static>>,
}

impl Tls {
    /// `versions` gives a file as it is now, and then as it was before. The earlier authorities are trusted too.
    pub fn load<'a>(settings: &Settings, versions: impl Fn(&Path) -> Vec<&'a Bytes>) -> Result<Self> {
        let Settings { certificate, key, ca, name } = settings;
        require!(certificate.is_some() == key.is_some(), "tls needs certificate and key together");
        require!(certificate.is_some() || ca.is_some(), "tls needs a certificate and key, a ca, or both");
        let own = certificate.as_ref().zip(key.as_ref());
        let own = own
            .map(|(chain, key)| identity((chain, versions(chain)[0]), (key, versions(key)[0])))
            .transpose()?;
        let roots = ca.as_deref().map(|ca| roots(ca, &versions(ca))).transpose()?;
        Ok(Self {
            listener: own.clone().map(|own| listener_config(own, roots.clone())),
            client: roots.map(|roots| client_config(own, roots)),
            name: name.as_deref().map(server_name).transpose()?,
        })
    }

    /// Whether a listener asks its clients for certificates.
    pub fn is_mutual(&self) -> bool {
        self.listener.is_some() && self.client.is_some()
    }

    pub fn listener_config(&self) -> Option<ServerConfig> {
        self.listener.as_deref().cloned()
    }

    pub fn accept(&self) -> Result<Connection> {
        let missing = || error!(InvalidArgument, "to listen, tls needs a certificate and a key");
        started(ServerConnection::new(self.listener.clone().ok_or_else(missing)?))
    }

    pub fn connect(&self, address: &str) -> Result<Connection> {
        let missing = || error!(InvalidArgument, "to connect, tls needs the ca that signed the server");
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
        let host = if host.is_empty() { "127.0.0.1" } else { host };
        let name = self.name.clone().map_or_else(|| server_name(host), Ok)?;
        started(ClientConnection::new(self.client.clone().ok_or_else(missing)?, name))
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn listener_config(own: Arc<SingleCertAndKey>, roots: Option<Arc<RootCertStore>>) -> Arc<ServerConfig> {
    let verifier = roots.map_or_else(WebPkiClientVerifier::no_client_auth, |roots| {
        WebPkiClientVerifier::builder_with_provider(roots, provider()).build().expect("there is a root")
    });
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let mut config =
        builder.expect("ring has TLS 1.3").with_client_cert_verifier(verifier).with_cert_resolver(own);
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

fn client_config(own: Option<Arc<SingleCertAndKey>>, roots: Arc<RootCertStore>) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let builder = builder.expect("ring has TLS 1.3").with_root_certificates(roots);
    let mut config = match own {
        Some(own) => builder.with_client_cert_resolver(own),
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    Arc::new(config)
}

fn identity(
    (certificate, chain): (&Path, &Bytes),
    (key, secret): (&Path, &Bytes),
) -> Result<Arc<SingleCertAndKey>> {
    let chain = parse_pem(certificate, chain, "certificate")?;
    let secret: PrivateKeyDer = parse_pem(key, secret, "unencrypted private key")?.remove(0);
    let mismatch = |cause| match cause {
        rustls::Error::InvalidCertificate(cause) => {
            unusable(certificate, format!("it must be an X.509 version 3 certificate ({cause})"))
        }
        cause => unusable(key, format!("it is no key for {} ({cause})", certificate.display())),
    };
    Ok(Arc::new(CertifiedKey::from_der(chain, secret, &provider()).map_err(mismatch)?.into()))
}

fn roots(ca: &Path, versions: &[&Bytes]) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for bytes in versions {
        for certificate in parse_pem(ca, bytes, "certificate")? {
            roots.add(certificate).map_err(|cause| unusable(ca, cause))?;
        }
    }
    Ok(Arc::new(roots))
}

/// At least one. The parser's own errors quote the file, which may be a secret.
fn parse_pem<T: PemObject>(path: &Path, bytes: &Bytes, what: &str) -> Result<Vec<T>> {
    let bytes = bytes.as_ref().map_err(|cause| unusable(path, cause))?;
    let text = String::from_utf8_lossy(bytes).replace('\u{feff}', "");
    let items = T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    items.filter(|it| !it.is_empty()).ok_or_else(|| unusable(path, format!("it holds no {what} in PEM")))
}

fn server_name(name: &str) -> Result<ServerName<'static>> {
    let malformed = |_| error!(InvalidArgument, "tls needs a host's name or IP address; got {name:?}");
    name.to_owned().try_into().map_err(malformed)
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    error!(InvalidArgument, "tls cannot use {}: {cause}", path.display())
}

fn started(side: Result<impl Into<Connection>, rustls::Error>) -> Result<Connection> {
    side.map(Into::into).map_err(|cause| error!(Unavailable, "cannot start TLS: {cause}"))
}

/// If it was TLS that ended a handshake, why. No retry would cure it.
pub fn refusal(peer: &str, cause: &io::Error) -> Option<Error> {
    use rustls::AlertDescription::*;
    use rustls::Error::{AlertReceived, InvalidCertificate};
    Some(match cause.get_ref()?.downcast_ref()? {
        InvalidCertificate(cause) if cause.to_string().contains("CaUsedAsEndEntity") => error!(
            Denied,
            "the certificate of {peer} is an authority's; make it with basicConstraints=CA:FALSE"
        ),
        InvalidCertificate(cause) => error!(Denied, "the certificate of {peer} is refused: {cause}"),
        AlertReceived(CertificateRequired) => {
            error!(Denied, "{peer} takes only clients with a certificate; set tls's certificate and key")
        }
        AlertReceived(
            alert @ (AccessDenied
            | BadCertificate
            | CertificateExpired
            | CertificateRevoked
            | CertificateUnknown
            | DecryptError
            | UnknownCA
            | UnsupportedCertificate),
        ) => error!(Denied, "{peer} has refused this side's certificate: {alert:?}"),
        cause => error!(Unavailable, "no TLS with {peer}: {cause}"),
    })
}
