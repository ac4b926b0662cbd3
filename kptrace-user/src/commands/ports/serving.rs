//! What the rules of one family do with one NodePort.

use std::net::IpAddr;

use model::{
    facts::rules::{ProxyEntry, Treatment},
    net::{Family, Hook},
};

use super::Survey;

#[derive(Clone, Debug)]
pub struct Serving {
    pub family: Family,
    pub handling: Handling,
    /// The node's addresses on which the rules serve NodePorts, or all of them if no rule says.
    pub addresses: Vec<IpAddr>,
    /// What is wrong, if the rules are missing.
    pub lack: Option<String>,
    pub is_by_ipvs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::AsRefStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Handling {
    Translated,
    /// A rule rejects it.
    NoEndpoints,
    /// A rule drops what comes from outside.
    NoLocalEndpoints,
    RulesMissing,
    /// The rules could not be read, or another proxy may do without them.
    Unknown,
}

impl Handling {
    /// Whether a rule is known to decide before any socket is asked.
    pub fn is_by_rule(self) -> bool {
        !matches!(self, Self::RulesMissing | Self::Unknown)
    }
}

impl Serving {
    /// `entries` are those of this family for the NodePort's number and Service.
    pub fn judge(survey: &Survey, family: Family, entries: &[&ProxyEntry]) -> Self {
        let rules = survey.proxies().find(|proxy| proxy.family == family).map(|proxy| &proxy.rules);
        let networks = rules.and_then(|rules| rules.node_port_addresses.as_ref());
        let is_served = |ip: &IpAddr| networks.is_none_or(|networks| networks.iter().any(|it| it.contains(ip)));
        let served: Vec<_> = survey.addresses_in(family).filter(is_served).collect();
        let has = |treatment| entries.iter().any(|entry| entry.treatment == treatment);
        let handling = match rules {
            _ if survey.rules.is_none() || survey.other_proxy.is_some() && entries.is_empty() => Ok(Handling::Unknown),
            None => Err(format!("this node has no {family} rules of kube-proxy's at all")),
            Some(rules) if entries.is_empty() => {
                Err(format!("kube-proxy's {family} rules ({}) have nothing for it", rules.backend))
            }
            // This is a filter rule, which needs no jump in the nat table.
            _ if has(Treatment::NoEndpoints) => Ok(Handling::NoEndpoints),
            Some(rules) if !rules.hooked.contains(&Hook::Prerouting) => {
                Err(format!("nothing on the PREROUTING hook jumps to kube-proxy's {family} rules ({})", rules.backend))
            }
            _ if served.is_empty() => {
                Err(format!("the rules serve NodePorts on none of this node's {family} addresses"))
            }
            _ if has(Treatment::NoLocalEndpoints) => Ok(Handling::NoLocalEndpoints),
            _ => Ok(Handling::Translated),
        };
        Self {
            family,
            addresses: if served.is_empty() { survey.addresses_in(family).collect() } else { served },
            handling: *handling.as_ref().unwrap_or(&Handling::RulesMissing),
            lack: handling.err(),
            is_by_ipvs: false,
        }
    }
}
