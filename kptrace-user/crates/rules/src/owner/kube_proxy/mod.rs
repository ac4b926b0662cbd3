//! kube-proxy, in each of its modes: its chains, and what they say of the Services.

mod near_miss;
mod services;
mod targets;

use model::facts::{
    ObjectName,
    rules::{Backend, ChainId, TableId},
};
use model::net::Family;
use smol_str::SmolStr;

pub(crate) use self::near_miss::near_miss;
pub use self::services::{Entry, Proxy, serving};
use super::{Meaning, Owner};
use crate::{
    evaluate::{Assumption, RuleRef},
    rule::{Expression, Field, Side, Test},
};

/// Its table in nftables mode.
pub const TABLE: &str = "kube-proxy";
/// In iptables, where every Service's rules start.
pub const SERVICES: &str = "KUBE-SERVICES";
/// In iptables, where it accepts the packets that it has marked.
pub const FORWARD: &str = "KUBE-FORWARD";
/// The rules that it puts into iptables' built-in chains.
pub const SERVICES_JUMP: &str = "-m comment --comment 'kubernetes service portals' -j KUBE-SERVICES";
pub const FORWARD_JUMP: &str = "-m comment --comment 'kubernetes forwarding rules' -j KUBE-FORWARD";

/// A Service, and the name of one of its ports.
pub type PortName = (ObjectName, Option<SmolStr>);

pub static OWNER: Owner = Owner {
    meaning: |stop| {
        stop.comment().contains("unallocated ClusterIPs").then_some(Meaning::Guard {
            reason: "The address is in the cluster's range for Services, and by this node's rules no Service has it.",
            advice: "Check the address with kubectl get services -A. A client may have kept that of a Service that is gone.",
        })
    },
    ..Owner::new("kube-proxy", &["KUBE-", TABLE])
};

pub fn keeps(chain: &ChainId) -> bool {
    Owner::of(chain).is_some_and(|owner| owner.name == OWNER.name)
}

/// Whether a DNAT rule in this chain is for an endpoint.
pub fn translates_in(chain: &ChainId) -> bool {
    chain.table.name == TABLE || chain.name.starts_with("KUBE-SEP-")
}

/// Whether one of its nat chains has this name. In nftables mode, those are its base chains of that type.
pub fn is_in_nat(chain: &str) -> bool {
    ["KUBE-SV", "KUBE-SEP-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-MARK-", "nat-"]
        .iter()
        .any(|start| chain.starts_with(start))
}

/// A short chain that a backend has if kube-proxy writes to it.
pub fn telltale_chain(backend: Backend, family: Family) -> ChainId {
    match backend {
        Backend::Nftables => TableId::new(backend, family, TABLE).chain("services"),
        _ => TableId::new(backend, family, "nat").chain("KUBE-POSTROUTING"),
    }
}

/// A chain of its nat table in iptables, which tells something of a packet that has been in it.
#[derive(Clone, Copy)]
pub enum NatChain {
    NodePorts,
    MarkForMasquerade,
    /// Before 1.25 the nat table only marked a SYN, for a general rule to drop.
    MarkForDrop,
    SourceRanges,
}

impl NatChain {
    pub fn is(self, chain: &str) -> bool {
        let start = match self {
            Self::NodePorts => "KUBE-NODEPORTS",
            Self::MarkForMasquerade => "KUBE-MARK-MASQ",
            Self::MarkForDrop => "KUBE-MARK-DROP",
            Self::SourceRanges => "KUBE-FW-",
        };
        chain.starts_with(start)
    }
}

/// Why one of its rules stops a SYN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    NoEndpoints,
    /// `is_internal` says whether the address is the ClusterIP, which the rules of nftables mode do not tell.
    NoLocalEndpoints {
        is_internal: Option<bool>,
    },
    SourceRange,
    WrongPort,
}

pub fn refusal(chain: &ChainId, comment: &str) -> Option<Refusal> {
    let is_internal =
        (chain.name == SERVICES).then_some(true).or((chain.name == "KUBE-EXTERNAL-SERVICES").then_some(false));
    Some(match (chain.table.name == TABLE, chain.name.as_str()) {
        _ if comment.ends_with("has no endpoints") => Refusal::NoEndpoints,
        _ if comment.ends_with("has no local endpoints") => Refusal::NoLocalEndpoints { is_internal },
        (true, "reject-chain") => Refusal::NoEndpoints,
        (true, "cluster-ips-check") if comment.contains("invalid ports") => Refusal::WrongPort,
        (true, name) if name.ends_with("-endpoints-check") => Refusal::NoLocalEndpoints { is_internal },
        (true, name) if name.starts_with("firewall-") => Refusal::SourceRange,
        (false, "KUBE-PROXY-FIREWALL" | "KUBE-SOURCE-RANGES-FIREWALL") => Refusal::SourceRange,
        _ => return None,
    })
}

/// Whether a rule is one of those that translate for Services.
pub fn is_service_rule(rule: RuleRef) -> bool {
    rule.base.is_nat && (rule.table.name == TABLE || rule.chain.name.starts_with("KUBE-"))
}

/// Whether an assumption makes the client a pod, or one that session affinity knows. `None` if it is about
/// something else. In nat, kube-proxy asks for a source only to tell those, and for source ranges.
pub fn makes_insider(assumption: &Assumption) -> Option<bool> {
    let Assumption::Rule { rule, questions, matches } = assumption else { return None };
    if !is_service_rule(*rule) || NatChain::SourceRanges.is(&rule.chain.name) {
        return None;
    }
    let [question] = questions[..] else { return None };
    match question.of.test {
        _ if question.is_about_earlier_packets => Some(*matches),
        Test::Compare { of: Expression::Field(Field::Address(Side::Source)), is_negated, .. } => {
            Some(*matches != is_negated)
        }
        // A pod that is sent to itself is found in a set of pairs.
        Test::Lookup { is_negated, .. } if question.of.test.reads(&|it| it == Field::Address(Side::Source)) => {
            Some(*matches != is_negated)
        }
        _ => None,
    }
}

/// In IPVS mode, whether a rule looks at one of its sets for traffic policy Local.
pub fn has_local_set(rule: RuleRef) -> bool {
    let is_local_set = |word: &str| word.starts_with("KUBE-") && word.contains("-LOCAL");
    rule.base.is_nat && rule.text().is_some_and(|text| text.split(' ').any(is_local_set))
}

/// Whether it is one of its nfacct counters, which have no quota.
pub(crate) fn is_plain_counter(name: &str) -> bool {
    ["ct_state_invalid_dropped_pkts", "localhost_nps_accepted_pkts"].contains(&name)
}

/// Whether a rule that it or the kubelet always writes with `-m mark` is printed without one.
pub(crate) fn lacks_its_mark(chain: &str, text: &str) -> bool {
    let is_about_mark = match chain {
        "KUBE-POSTROUTING" => text.ends_with("-A KUBE-POSTROUTING -j RETURN"),
        "KUBE-FIREWALL" => text.contains("for dropping marked packets"),
        FORWARD => text.ends_with("\"kubernetes forwarding rules\" -j ACCEPT"),
        _ => false,
    };
    is_about_mark && !text.contains(" --mark ")
}

/// `namespace/name:port`, then maybe words. An unnamed port kept its colon before 1.19.
pub fn service_in_comment(comment: &str) -> Option<PortName> {
    let first = comment.split(' ').next()?;
    let (service, port) = first.split_once(':').unwrap_or((first, ""));
    Some((service.parse().ok()?, (!port.is_empty()).then(|| port.into())))
}

/// `kind-HASH-namespace/name/protocol/port`. An endpoint's chain adds `__` and the address.
fn service_in_chain(chain: &str) -> Option<PortName> {
    let mut parts = chain.split("__").next()?.splitn(3, '-').nth(2)?.split('/');
    let service = ObjectName { namespace: parts.next()?.into(), name: parts.next()?.into() };
    Some((service, parts.nth(1).filter(|port| !port.is_empty()).map(Into::into)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(model::testing::seeded())]

        #[test]
        fn names_come_back_out_of_comments_and_chains(namespace in "[a-z][a-z0-9-]{0,9}", name in "[a-z][a-z0-9-]{0,9}", port in "[a-z-]{0,4}") {
            let expected = Some((ObjectName { namespace: namespace.as_str().into(), name: name.as_str().into() }, (!port.is_empty()).then(|| port.as_str().into())));
            prop_assert_eq!(&service_in_comment(&format!("{namespace}/{name}:{port} cluster IP")), &expected);
            prop_assert_eq!(&service_in_chain(&format!("external-ABCD2345-{namespace}/{name}/tcp/{port}")), &expected);
        }
    }

    #[test]
    fn other_comments_name_no_service() {
        assert_eq!(service_in_comment("kubernetes service nodeports; NOTE: this must be the last rule"), None);
    }
}
