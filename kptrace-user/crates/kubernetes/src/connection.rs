//! Builds the client of the API server. kube's own refuses a version 1 client certificate and a token file with a
//! final newline, both of which kubectl takes.

use std::{fs, sync::Arc};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::*;
use http::{HeaderValue, Request, Uri, header::AUTHORIZATION};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
    config::AuthInfo,
};
use rustls::{
    CertificateError, ClientConfig, InconsistentKeys,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::{BoxError, Service, ServiceBuilder, retry::RetryLayer};

use crate::api::describe;

/// It does not connect.
pub fn client(mut config: Config, proxy: Option<&Intercept>) -> Result<Client> {
    let identity = take_identity(&mut config.auth_info)?;
    // Without TLS, the system's certificates are not needed, and may be absent.
    if config.cluster_url.scheme_str() == Some("http") && proxy.is_none() {
        config.root_cert.get_or_insert_default();
    }
    let mut tls = config.rustls_client_config().map_err(|error| anyhow!(describe(&error)))?;
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    let Some(proxy) = proxy else { return over(direct, tls, config) };
    if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http().enable_http1();
        let tunnel = Tunnel::new(proxy.uri().clone(), to_proxy.wrap_connector(direct));
        over(proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth), tls, config)
    } else {
        let sign_in = |socks: SocksV5<_>, (user, password): (&str, &str)| socks.with_auth(user.into(), password.into());
        over(proxy.raw_auth().into_iter().fold(SocksV5::new(proxy.uri().clone(), direct), sign_in), tls, config)
    }
}

fn over<C>(connector: C, tls: ClientConfig, mut config: Config) -> Result<Client>
where
    C: Service<Uri, Future: Send, Error: Into<BoxError>> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin,
{
    let mut secure = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone().filter(|name| !name.is_empty()) {
        let name = name.try_into().context("its tls-server-name is no name")?;
        secure = secure.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let mut connector = TimeoutConnector::new(secure.enable_http1().wrap_connector(connector));
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_write_timeout(config.write_timeout);
    let http = legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build::<_, Body>(connector);
    let token_file = config.auth_info.token_file.take().filter(|path| !path.is_empty());
    let token_file = token_file.map(|path| bearer(&path).map(|first| (path, first))).transpose()?;
    // A pod's token is replaced before it expires.
    let add_token = move |mut request: Request<Body>| {
        let token = token_file.as_ref().map(|(path, first)| bearer(path).unwrap_or_else(|_| first.clone()));
        request.headers_mut().extend(token.map(|token| (AUTHORIZATION, token)));
        request
    };
    let in_words = |error: kube::Error| anyhow!(describe(&error));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(RetryLayer::new(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer().map_err(in_words).context("cannot get its credentials")?)
        .layer(config.extra_headers_layer().map_err(in_words)?)
        .map_request(add_token)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

fn bearer(path: &str) -> Result<HeaderValue> {
    let token = fs::read_to_string(path).with_context(|| format!("cannot read the token file {path}"))?;
    let header = HeaderValue::try_from(format!("Bearer {}", token.trim()));
    let mut header = header.ok().with_context(|| format!("the token file {path} holds more than a token"))?;
    header.set_sensitive(true);
    Ok(header)
}

fn take_identity(user: &mut AuthInfo) -> Result<Option<CertifiedKey>> {
    let key_data = user.client_key_data.take();
    let key = pem("key", key_data.as_ref().map(ExposeSecret::expose_secret), user.client_key.take())?;
    let chain = pem("certificate", user.client_certificate_data.take().as_deref(), user.client_certificate.take())?;
    let (chain, key) = match (chain, key) {
        (Some(chain), Some(key)) => (chain, key),
        (Some(_), None) => bail!("it has a client certificate and no key"),
        (None, _) => return Ok(None),
    };
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain).map_while(Result::ok).collect();
    ensure!(!chain.is_empty(), "its client certificate is not in PEM");
    let key = PrivateKeyDer::from_pem_slice(&key).ok().context("its client key is not in PEM, or has a password")?;
    let key = rustls::crypto::ring::sign::any_supported_type(&key).ok();
    let identity = CertifiedKey::new(
        chain,
        key.context("its client key is none of RSA from 2,048 bits, P-256, P-384 and Ed25519")?,
    );
    ensure!(
        identity.keys_match() != Err(InconsistentKeys::KeyMismatch.into()),
        "its client key does not belong to its client certificate"
    );
    Ok(Some(identity))
}

fn pem(what: &str, data: Option<&str>, path: Option<String>) -> Result<Option<Vec<u8>>> {
    match (data.filter(|data| !data.is_empty()), path.filter(|path| !path.is_empty())) {
        (Some(data), _) => {
            let decoded = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
            decoded.ok().map(Some).with_context(|| format!("its client-{what}-data is not in base64"))
        }
        (None, Some(path)) => {
            fs::read(&path).map(Some).with_context(|| format!("cannot read the client {what} {path}"))
        }
        (None, None) => Ok(None),
    }
}

/// Why TLS failed, as the rest of a sentence about the API server.
pub fn describe_tls(error: &rustls::Error) -> String {
    use CertificateError::*;
    let fault = match error {
        rustls::Error::InvalidCertificate(fault) => fault,
        rustls::Error::AlertReceived(_) => return "it refuses the TLS connection, or the client certificate".into(),
        rustls::Error::InvalidMessage(_) => return "what answers there does not speak TLS".into(),
        other => return format!("TLS failed: {other}"),
    };
    let has = |name: &str| format!("{fault:?}").contains(name);
    let words = match fault {
        UnknownIssuer | BadSignature => "is not signed by the kubeconfig's certificate authority",
        Expired | ExpiredContext { .. } => "has expired",
        NotValidYet | NotValidYetContext { .. } => "is not valid yet, or this machine's clock is behind",
        NotValidForName | NotValidForNameContext { .. } => {
            "is not for this name or address. Set tls-server-name in the kubeconfig to one that it has"
        }
        _ if has("CaUsedAsEndEntity") => {
            "is marked as a certificate authority's (CA:TRUE), which kptrace does not accept from a server. Issue one without that mark"
        }
        _ if has("UnsupportedCertVersion") => "is of X.509 version 1, which kptrace does not accept from a server",
        _ => return format!("its certificate cannot be accepted ({fault})"),
    };
    format!("its certificate {words}")
}
