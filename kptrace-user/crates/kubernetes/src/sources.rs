//! The flags that say where knowledge of Services comes from.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use kube::Client;

use super::{Catalog, api::describe, connection, credentials::Credentials, file, proxy, relay};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct Sources {
    #[command(flatten)]
    pub credentials: Credentials,
    /// Without the API server, use the output of `kubectl get services,endpointslices,pods -A -o yaml`
    #[arg(long = "services", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Do not contact the API server
    #[arg(long, conflicts_with_all = ["kubeconfig", "context"])]
    pub no_api: bool,
}

#[derive(Clone)]
pub struct Server {
    pub client: Client,
    pub url: String,
}

impl Server {
    /// It does not connect, except in an agent.
    pub async fn find(credentials: &Credentials) -> Result<Self> {
        if let Some(server) = relay::instead() {
            return Ok(server);
        }
        let (config, proxy) = credentials.find().await?;
        let proxy = proxy::choose(&config.cluster_url, proxy.as_deref())?;
        // The address goes into reports and recordings, so a user and password must not go with it.
        let userinfo = config.cluster_url.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
        let secret = userinfo.map_or(String::new(), |(userinfo, _)| format!("{userinfo}@"));
        let mut url: String = config.cluster_url.to_string().replacen(&secret, "", 1).trim_end_matches('/').into();
        url.extend(
            proxy.iter().flat_map(|it| it.uri().authority()).map(|proxy| format!(" (through the proxy {proxy})")),
        );
        let client = connection::client(config, proxy.as_ref()).context("cannot use the kubeconfig")?;
        Ok(relay::with_fallback(Self { client, url }).await)
    }

    /// Says in one line why a request failed.
    pub fn complaint(&self, error: &anyhow::Error) -> anyhow::Error {
        anyhow!("cannot use the API server {}: {}", self.url, describe(error.as_ref()))
    }
}

impl Sources {
    /// Reads the credentials and the file, and connects to nothing. Warns if there is no server to ask.
    pub async fn open(&self) -> Result<(Option<Server>, Option<Catalog>)> {
        let (server, file) = self.find().await?;
        if let (Some(Err(error)), None) = (&server, &file) {
            log::warn!(
                "{error:#}, so Services come from kube-proxy's rules alone (--kubeconfig or --services tells more)"
            );
        }
        Ok((server.and_then(Result::ok), file))
    }

    /// The server is `None` if none is wanted. Only a bad file or kubeconfig that the user named is an error.
    pub async fn find(&self) -> Result<(Option<Result<Server>>, Option<Catalog>)> {
        let file = self.file.as_deref().map(file::read).transpose()?;
        if self.no_api {
            return Ok((None, file));
        }
        match Server::find(&self.credentials).await {
            Err(error) if self.credentials.are_explicit() => Err(error),
            server => Ok((Some(server), file)),
        }
    }
}
