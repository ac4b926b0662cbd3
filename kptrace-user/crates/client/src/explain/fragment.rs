//! What can be told from a few pasted lines, which show neither all rules nor their order.

use model::{
    facts::{
        cluster::Source,
        rules::{Action, Rule},
    },
    net::{Address, Protocol},
    report::Service,
};
use rules::owner::kube_proxy::service_in_comment;

#[derive(Debug)]
pub struct Fragment {
    pub port: u16,
    pub service: Service,
    pub endpoints: Vec<Address>,
}

impl Fragment {
    /// `None` unless a rule of kube-proxy's names the port. A NodePort's has no destination address.
    pub fn find(rules: &[Rule], protocol: Protocol, port: u16) -> Option<Self> {
        let service = |rule: &Rule| service_in_comment(rule.comment.as_deref()?);
        let for_port =
            rules.iter().filter(|rule| rule.ports_of(protocol).contains(&(port..=port)) && service(rule).is_some());
        let found = service(for_port.min_by_key(|rule| rule.destination.is_some())?)?;
        let own = rules.iter().filter(|rule| service(rule).as_ref() == Some(&found));
        let endpoints = own.filter_map(|rule| if let Action::Dnat(to) = rule.action { to } else { None }).collect();
        let (name, port_name) = found;
        Some(Self { port, service: Service { name, port_name, source: Source::Rules }, endpoints })
    }
}
