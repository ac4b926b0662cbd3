//! Puts into sentences why the policies allow a connection, or do not.

use k8s_openapi::{
    api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::util::intstr::IntOrString,
};
use model::text;

use super::{Connection, Direction, Fit, Party, Policies, Rule, Selecting, selector};

const MAX_POLICIES: usize = 6;
/// Those that a controller adds for one revision or one pod. A policy that used them would not last.
const PASSING_LABELS: [&str; 5] = ["-hash", "-generation", "pod-name", "-index", "controller-uid"];

impl Policies {
    /// A sentence for each policy that selects an end, and one for an end that none selects.
    pub fn explain(&self, connection: &Connection) -> Vec<String> {
        let of_end = |direction| {
            let (own, mut policies) = (connection.ends(direction).0, self.selecting(connection, direction));
            let kind = noun(direction);
            if policies.is_empty() {
                let open = own.selectable().map(|_| format!("No NetworkPolicy limits the {kind} of {}.", name(own)));
                return Vec::from_iter(open);
            }
            policies.sort_by_key(|policy| std::cmp::Reverse((policy.fit(), policy.rules.len())));
            let rest = policies.split_off(policies.len().min(MAX_POLICIES));
            let sentence = |policy: &Selecting| {
                format!(
                    "NetworkPolicy {} selects {}, and {}.",
                    policy.name,
                    name(own),
                    lack(policy, connection, direction)
                )
            };
            let more = (!rest.is_empty()).then(|| format!("So do {}.", text::list(rest.iter().map(|it| it.name))));
            policies.iter().map(sentence).chain(more).collect()
        };
        [Direction::Egress, Direction::Ingress].into_iter().flat_map(of_end).collect()
    }

    /// What to add. `None` unless they deny the connection.
    pub fn fix(&self, connection: &Connection) -> Option<String> {
        let addition = |direction| {
            let (own, other) = connection.ends(direction);
            let peer = match other.selectable() {
                Some(pod) => {
                    let mut labels = pod.labels.clone();
                    labels.retain(|key, _| !PASSING_LABELS.iter().any(|end| key.ends_with(end)));
                    let which =
                        if labels.is_empty() { String::new() } else { format!(" with {}", text::selector(&labels)) };
                    format!("the pods{which} in the namespace {}", pod.name.namespace)
                }
                None => format!("the ipBlock {}", ipnet::IpNet::from(other.ip)),
            };
            let (kind, way, protocol, port) =
                (noun(direction), preposition(direction), connection.protocol.name(), connection.port);
            format!(
                "In a NetworkPolicy that selects {}, add an {kind} rule for {protocol} {port} {way} {peer}.",
                name(own)
            )
        };
        let denying =
            [Direction::Egress, Direction::Ingress].into_iter().filter(|it| self.fit(connection, *it) == Fit::No);
        Some(denying.map(addition).collect::<Vec<_>>().join(" ")).filter(|words| !words.is_empty())
    }
}

fn noun(direction: Direction) -> &'static str {
    if direction == Direction::Egress { "egress" } else { "ingress" }
}

fn preposition(direction: Direction) -> &'static str {
    if direction == Direction::Egress { "to" } else { "from" }
}

fn name(party: &Party) -> String {
    party.selectable().map_or(party.ip.to_string(), |pod| format!("pod {}", pod.name.name))
}

fn lack(policy: &Selecting, connection: &Connection, direction: Direction) -> String {
    let (other, kind, way) = (connection.ends(direction).1, noun(direction), preposition(direction));
    let rules = |is_wanted: fn(Fit, bool) -> bool| -> Vec<&Rule> {
        policy.rules.iter().filter(|(_, fit, has_port)| is_wanted(*fit, *has_port)).map(|(rule, ..)| rule).collect()
    };
    let ports = |rules: &[&Rule]| text::list(rules.iter().flat_map(|rule| rule.ports).map(port));
    let peers = |rules: &[&Rule]| {
        text::list(rules.iter().flat_map(|rule| rule.peers).map(|it| peer(it, &policy.name.namespace)))
    };
    let protocol = connection.protocol.name();
    let (with_peer, with_port, all) =
        (rules(|fit, _| fit == Fit::Yes), rules(|_, has_port| has_port), rules(|_, _| true));
    let described = match other.selectable() {
        Some(pod) if pod.labels.is_empty() => format!("pod {}, which has no labels", pod.name),
        Some(pod) => format!("pod {}, which has {}", pod.name, text::selector(&pod.labels)),
        None => other.ip.to_string(),
    };
    let wanted = connection.port;
    match policy.fit() {
        Fit::Yes => "allows this connection".into(),
        Fit::Unknown => {
            format!("may allow this connection, by labels of namespaces that could not be read ({})", peers(&with_port))
        }
        Fit::No if all.is_empty() => format!("has no {kind} rule"),
        Fit::No if !with_peer.is_empty() => {
            format!("allows {kind} {way} {} only on {}, not on {protocol} {wanted}", name(other), ports(&with_peer))
        }
        Fit::No if !with_port.is_empty() => {
            format!("allows {protocol} {wanted} only {way} {}, not {way} {described}", peers(&with_port))
        }
        Fit::No => format!(
            "has no rule for {protocol} {wanted}, nor {way} {described}. Its rules are for {}, {way} {}",
            ports(&all),
            peers(&all)
        ),
    }
}

fn port(port: &NetworkPolicyPort) -> String {
    let protocol = port.protocol.as_deref().unwrap_or("TCP");
    match (&port.port, port.end_port) {
        (Some(IntOrString::Int(first)), Some(last)) => format!("{protocol} {first}-{last}"),
        (Some(IntOrString::Int(number)), None) => format!("{protocol} {number}"),
        (Some(IntOrString::String(name)), _) => format!("the {protocol} port named {name}"),
        (None, _) => format!("any {protocol} port"),
    }
}

fn peer(peer: &NetworkPolicyPeer, own_namespace: &str) -> String {
    if let Some(block) = &peer.ip_block {
        let except = block.except.iter().filter(|all| !all.is_empty()).map(|all| format!(" but {}", text::list(all)));
        return block.cidr.clone() + &except.collect::<String>();
    }
    let with = |wanted| selector(wanted).filter(|it| !it.selects_all()).map(|it| format!(" with {it}"));
    let place = match peer.namespace_selector.as_ref().map(|it| with(Some(it))) {
        Some(Some(labels)) => format!("namespaces{labels}"),
        Some(None) => "any namespace".into(),
        None => own_namespace.into(),
    };
    format!("pods{} in {place}", with(peer.pod_selector.as_ref()).unwrap_or_default())
}
