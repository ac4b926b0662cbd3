//! What Kubernetes intends at one moment, for commands that look once and end.

use std::{net::IpAddr, time::Duration};

use anyhow::{Result, anyhow};
use model::facts::cluster::Source;
use smol_str::SmolStr;
use tokio::time::timeout;

use super::{
    Catalog, Server, Sources,
    api::{self, Membership},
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
        let Some(server) = server else { return Ok(Self { catalog: file, ..Self::default() }) };
        let late = |_| Err(anyhow!("it did not answer in {} s", TIME_LIMIT.as_secs()));
        let (listing, membership) = tokio::join!(
            timeout(TIME_LIMIT, api::list(&server.client)),
            timeout(TIME_LIMIT, own_node(&server, addresses))
        );
        let (url, (membership, node_addresses)) = (server.url, membership.unwrap_or((Membership::Unknown, Vec::new())));
        let without_server = |trouble| Self { catalog: file, trouble: Some(trouble), ..Self::default() };
        Ok(match (membership, listing.unwrap_or_else(late)) {
            (Membership::Stranger, _) => without_server(Trouble::WrongCluster { url }),
            (_, Err(error)) => without_server(Trouble::Unusable { url, reason: error.to_string() }),
            (membership, Ok((catalog, lack))) => Self {
                catalog: Some(catalog),
                is_live: true,
                node: if let Membership::Node(name) = membership { Some(name) } else { None },
                node_addresses,
                trouble: lack.map(|reason| Trouble::NoEndpoints { reason }),
            },
        })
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
