//! What is known of Services at each moment: from the API server, else the file, else the rules.

use kubernetes::Catalog;
use model::{
    facts::cluster::{ServiceLookup, Source},
    net::Address,
};
use smol_str::SmolStr;

#[derive(Default)]
pub struct Knowledge {
    pub file: Option<Catalog>,
    /// The last complete listing, with the changes since.
    pub api: Option<Catalog>,
    /// A listing that is not complete yet.
    pub filling: Option<Catalog>,
    pub is_live: bool,
    pub wrong_cluster: Option<String>,
    pub node: Option<SmolStr>,
    /// Whether the API server may still answer soon enough to be waited for.
    pub is_awaited: bool,
    /// Whether the selection may have to change.
    pub is_changed: bool,
}

impl Knowledge {
    pub fn catalog(&self) -> Option<(&Catalog, Source)> {
        let api = self.api.as_ref().map(|catalog| (catalog, Source::Api));
        api.or(self.file.as_ref().map(|catalog| (catalog, Source::File)))
    }

    pub fn lookup(&self, destination: Address) -> ServiceLookup {
        let catalog = self.catalog();
        ServiceLookup {
            source: catalog.map_or(Source::Rules, |(_, source)| source),
            is_live: self.is_live,
            wrong_cluster: self.wrong_cluster.clone(),
            matches: catalog.map(|(catalog, _)| catalog.matches(destination)).unwrap_or_default(),
            node: self.node.clone(),
            deleted_at: catalog.and_then(|(catalog, _)| catalog.deleted_at),
        }
    }

    /// What is used in place of the API server, in words.
    pub fn fallback(&self) -> &'static str {
        match self.catalog() {
            Some((_, Source::Api)) => "what it last said",
            Some(_) => "the --services file",
            None => "kube-proxy's rules",
        }
    }
}
