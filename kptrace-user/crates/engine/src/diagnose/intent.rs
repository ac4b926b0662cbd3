//! Which Service a destination belongs to, and so what should have happened to the SYN.

use model::{
    facts::{
        Facts,
        cluster::{Endpoint, Role, ServicePort, Source},
        rules::{ProxyEntry, ProxyRules},
    },
    net::Address,
    report::Service,
};

pub struct Intent<'a> {
    pub service: Service,
    pub role: Role,
    /// What Kubernetes says of it. `None` if only the rules name it.
    pub port: Option<&'a ServicePort>,
}

impl<'a> Intent<'a> {
    /// `is_local` says whether the destination's address is the node's, which a NodePort needs.
    pub fn find(destination: Address, is_local: bool, is_translated: bool, facts: Facts<'a>) -> Option<Self> {
        let lookup = facts.services(destination).known();
        let mut ports =
            lookup.iter().flat_map(|lookup| &lookup.matches).filter(|port| port.role != Role::NodePort || is_local);
        // An endpoint on the node's own address may share its number with a NodePort, which wins.
        let best = ports.clone().find(|port| port.role != Role::Endpoint).or_else(|| ports.next());
        if let (Some(port), Some(lookup)) = (best, lookup) {
            let service = Service { name: port.name.clone(), port_name: port.port_name.clone(), source: lookup.source };
            return Some(Self { service, role: port.role, port: Some(port) });
        }
        // Reading all of kube-proxy's rules is dear, and pointless where the API server knows better.
        if !is_translated && lookup.is_some_and(|lookup| lookup.is_live) {
            return None;
        }
        let entry = entry(facts.proxy(destination).known()?.as_ref()?, is_local)?;
        Some(Self {
            service: Service { name: entry.service.clone(), port_name: entry.port_name.clone(), source: Source::Rules },
            role: if entry.ip.is_some() { Role::ClusterIp } else { Role::NodePort },
            port: None,
        })
    }

    pub fn wants_translation(&self) -> bool {
        self.role != Role::Endpoint
    }

    pub fn endpoint(&self, address: Address) -> Option<&'a Endpoint> {
        self.port?.endpoint(address)
    }

    /// `None` if the endpoints are not known.
    pub fn has_endpoint(&self, address: Address) -> Option<bool> {
        self.port?.endpoints.as_ref().map(|_| self.endpoint(address).is_some_and(|endpoint| endpoint.is_usable))
    }

    /// The Service as `kubectl` takes it.
    pub fn kubectl(&self, verb: &str) -> String {
        let name = &self.service.name;
        format!("kubectl -n {} {verb} service {}", model::text::word(&name.namespace), model::text::word(&name.name))
    }
}

/// The entry that decides: one for the address itself before a NodePort's.
pub fn entry(rules: &ProxyRules, is_local: bool) -> Option<&ProxyEntry> {
    let applicable = rules.entries.iter().filter(|entry| entry.ip.is_some() || is_local);
    applicable.min_by_key(|entry| (entry.ip.is_none(), entry.treatment == model::facts::rules::Treatment::Translate))
}
