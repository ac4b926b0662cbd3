//! The thing to go and mend: a node, a pod, a Service, or the way between nodes.

mod shared;
#[cfg(test)]
mod tests;

use std::{fmt, net::IpAddr};

use smol_str::SmolStr;

use crate::{
    facts::ObjectName,
    report::{Cause, Fix, Pod, Report},
};

pub use shared::{Answer, Failure, shared};

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Culprit {
    Node {
        node: SmolStr,
    },
    Service {
        service: ObjectName,
    },
    Pod(Peer),
    /// Whatever lies between nodes. An end that is `None` stands for many.
    Way {
        from: Option<SmolStr>,
        to: Option<SmolStr>,
        is_both_ways: bool,
    },
    /// The SYN left the traced nodes for this peer, so the fault is there or on the way.
    Untraced(Peer),
}

/// One end of a connection, as far as it is known. A pod is one peer in both IP families.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer {
    pub pod: Option<ObjectName>,
    /// Only where no pod is known.
    pub ip: Option<IpAddr>,
    pub node: Option<SmolStr>,
}

/// All the attempts of a watch that failed through one culprit.
#[derive(Clone, Debug)]
pub struct Finding {
    pub culprit: Culprit,
    pub attempts: u64,
    pub services: Vec<ObjectName>,
    /// The commonest.
    pub cause: Cause,
}

impl Culprit {
    pub fn node(name: &SmolStr) -> Self {
        Self::Node { node: name.clone() }
    }

    pub fn way(from: &SmolStr, to: &SmolStr) -> Self {
        Self::Way { from: Some(from.clone()), to: Some(to.clone()), is_both_ways: false }
    }

    /// The fix of one of its attempts, so that it mends the others too.
    pub fn fix(&self, cause: &Cause) -> Fix {
        let (Self::Way { from, to, is_both_ways }, Some(Self::Way { from: Some(sender), to: Some(receiver), .. })) =
            (self, &cause.culprit)
        else {
            return cause.fix.clone();
        };
        let [from, to] = [from, to].map(|end| end.as_deref().unwrap_or("every node"));
        let way = format!("from {from} to {to}{}", if *is_both_ways && from != to { " and back" } else { "" });
        Fix { summary: cause.fix.summary.replace(&format!("from {sender} to {receiver}"), &way), ..cause.fix.clone() }
    }

    /// For a narrow column.
    pub fn brief(&self) -> String {
        match self {
            Self::Service { service } => format!("Service {}", service.name),
            Self::Pod(Peer { pod: Some(pod), .. }) => format!("pod {}", pod.name),
            Self::Untraced(Peer { pod: Some(pod), .. }) => format!("pod {} or the way", pod.name),
            _ => self.to_string().trim_start_matches("the ").into(),
        }
    }
}

impl Peer {
    pub fn new(pod: Option<&Pod>, ip: IpAddr) -> Self {
        match pod {
            Some(Pod { name, node }) => Self { pod: Some(name.clone()), ip: None, node: node.clone() },
            None => Self { ip: Some(ip), ..Self::default() },
        }
    }

    /// Where the attempt's SYN was last sent.
    pub fn server_of(report: &Report) -> Self {
        Self::new(report.pod.as_ref(), report.dnat.unwrap_or(report.destination).ip)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.pod.as_ref().map(|pod| format!("pod {pod}")).or(self.ip.map(|ip| ip.to_string()));
        let parts: Vec<_> = name.as_deref().into_iter().chain(self.node.as_deref()).collect();
        f.write_str(&if parts.is_empty() { "(others)".into() } else { parts.join(" on ") })
    }
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node { node } => f.write_str(node),
            Self::Service { service } => write!(f, "Service {service}"),
            // The node of a faulty pod is not to be mended, so it is not named beside it.
            Self::Pod(peer) => Peer { node: None, ..peer.clone() }.fmt(f),
            Self::Untraced(peer) => write!(f, "{peer} or the way to it"),
            Self::Way { from, to, is_both_ways } => match (from, to, is_both_ways) {
                (Some(from), Some(to), false) => write!(f, "the way from {from} to {to}"),
                (Some(from), Some(to), true) => write!(f, "the way between {from} and {to}"),
                (None, Some(to), false) => write!(f, "the way to {to}"),
                (None, Some(to), true) => write!(f, "the way to and from {to}"),
                (Some(from), None, _) => write!(f, "the way from {from}"),
                (None, None, _) => f.write_str("the network between the nodes"),
            },
        }
    }
}
