//! Which Service a destination belongs to, and so what should have happened to the SYN.

use model::{
    facts::{
        cluster::{Endpoint, Role, ServicePort, Source},
        rules::{ProxyEntry, ProxyRules},
    },
    net::Address,
    report::Service,
    time::Moment,
};

use super::case::Case;

#[derive(Clone)]
pub struct Intent<'a> {
    pub service: Service,
    pub role: Role,
    /// What Kubernetes says of it. `None` if only the rules name it.
    pub port: Option<&'a ServicePort>,
    /// When the attempt's first SYN came, and kube-proxy's rules chose its endpoint.
    started: Moment,
}

impl<'a> Intent<'a> {
    pub fn find(case: &Case<'a>) -> Option<Self> {
        let (destination, started, facts) = (case.destination(), case.attempt.started(), case.facts);
        // A NodePort needs an address of the node's.
        let (is_local, is_translated) = (case.is_for_node(), case.transmission.dnat.is_some());
        let lookup = facts.services(destination).known();
        let mut ports =
            lookup.iter().flat_map(|lookup| &lookup.matches).filter(|port| port.role != Role::NodePort || is_local);
        // An endpoint on the node's own address may share its number with a NodePort, which wins.
        let best = ports.clone().find(|port| port.role != Role::Endpoint).or_else(|| ports.next());
        if let (Some(port), Some(lookup)) = (best, lookup) {
            let service = Service { name: port.name.clone(), port_name: port.port_name.clone(), source: lookup.source };
            return Some(Self { service, role: port.role, port: Some(port), started });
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
            started,
        })
    }

    pub fn wants_translation(&self) -> bool {
        self.role != Role::Endpoint
    }

    /// In any state, even one that has left the Service a short while ago.
    pub fn endpoint(&self, address: Address) -> Option<&'a Endpoint> {
        self.port?.endpoint(address).or_else(|| self.port?.former_endpoint(address))
    }

    /// Whether the rules may have sent the SYN there. `None` if the endpoints are not known.
    pub fn has_endpoint(&self, address: Address) -> Option<bool> {
        self.port.filter(|port| port.endpoints.is_some()).map(|port| port.is_or_was_usable(address, self.started))
    }

    /// The proxy that the Service's label names in place of kube-proxy.
    pub fn proxy_name(&self) -> Option<&'a str> {
        self.port?.proxy_name.as_deref()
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
