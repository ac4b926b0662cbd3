//! What Kubernetes intends at one moment, for commands that look once and end.

use std::{cell::Cell, net::IpAddr, time::Duration};

use anyhow::{Result, anyhow};
use kube::Client;
use model::facts::cluster::Source;
use smol_str::SmolStr;
use tokio::time::timeout;

use super::{
    Catalog, Knowledge, Server, Sources,
    api::{self, Membership},
    follow::{self, Listing},
};

const TIME_LIMIT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Snapshot {
    /// From the API server, else from the file.
    pub catalog: Option<Catalog>,
    /// Whether the catalog is the API server's.
    pub is_live: bool,
    /// This node's name in the cluster, if its Node could be read.
    pub node: Option<SmolStr>,
    /// Those that its Node lists.
    pub node_addresses: Vec<IpAddr>,
    pub trouble: Option<Trouble>,
    /// The API server, if it has answered.
    pub client: Option<Client>,
}

/// Why the API server told less than it might have.
pub enum Trouble {
    Unusable { url: String, reason: String },
    WrongCluster { url: String },
    NoEndpoints { reason: String },
}

impl Snapshot {
    /// Only a bad file or kubeconfig is an error. `addresses` are this node's.
    pub async fn take(sources: &Sources, addresses: &[IpAddr]) -> Result<Self> {
        let (server, file) = sources.open().await?;
        Ok(Self::of(server, file, addresses).await)
    }

    pub async fn of(server: Option<Server>, file: Option<Catalog>, addresses: &[IpAddr]) -> Self {
        let Some(server) = server else { return Self { catalog: file, ..Self::default() } };
        let late = |_| Err(anyhow!("it did not answer in {} s", TIME_LIMIT.as_secs()));
        let (listing, membership) = tokio::join!(
            timeout(TIME_LIMIT, async { follow::list(&server.client, &Cell::default()).await }),
            timeout(TIME_LIMIT, own_node(&server, addresses))
        );
        let (url, (membership, node_addresses)) = (server.url, membership.unwrap_or((Membership::Unknown, Vec::new())));
        let without_server = |trouble| Self { catalog: file, trouble: Some(trouble), ..Self::default() };
        match (membership, listing.unwrap_or_else(late)) {
            (Membership::Stranger, _) => without_server(Trouble::WrongCluster { url }),
            (_, Err(error)) => without_server(Trouble::Unusable { url, reason: error.to_string() }),
            (membership, Ok(Listing { catalog, without_endpoints, .. })) => Self {
                catalog: Some(catalog),
                is_live: true,
                node: if let Membership::Node(name) = membership { Some(name) } else { None },
                node_addresses,
                client: Some(server.client),
                trouble: without_endpoints.map(|reason| Trouble::NoEndpoints { reason }),
            },
        }
    }

    pub fn knowledge(&self) -> Knowledge {
        let (api, file) = if self.is_live { (self.catalog.clone(), None) } else { (None, self.catalog.clone()) };
        let wrong_cluster = match &self.trouble {
            Some(Trouble::WrongCluster { url }) => Some(url.clone()),
            _ => None,
        };
        Knowledge { api, file, is_live: self.is_live, wrong_cluster, node: self.node.clone(), ..Knowledge::default() }
    }

    /// In words, what the API server could not tell.
    pub fn gap(&self) -> Option<String> {
        let fallback = if self.catalog.is_some() { "the --services file" } else { "kube-proxy's rules alone" };
        match self.trouble.as_ref()? {
            Trouble::Unusable { url, reason } => {
                Some(format!("cannot use the API server {url}: {reason}. Services come from {fallback}"))
            }
            Trouble::NoEndpoints { reason } => Some(format!("cannot read endpoints from the API server: {reason}")),
            Trouble::WrongCluster { .. } => None,
        }
    }

    pub fn source(&self) -> Source {
        match self.catalog {
            Some(_) if self.is_live => Source::Api,
            Some(_) => Source::File,
            None => Source::Rules,
        }
    }
}

async fn own_node(server: &Server, addresses: &[IpAddr]) -> (Membership, Vec<IpAddr>) {
    let membership = api::membership(&server.client, &host::name(), addresses).await;
    let listed = match &membership {
        Membership::Node(name) => api::node_addresses(&server.client, name).await.unwrap_or_default(),
        _ => Vec::new(),
    };
    (membership, listed)
}
