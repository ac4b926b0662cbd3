//! Docker. It rewrites its own chains, may set FORWARD's policy to DROP, and leaves DOCKER-USER to others.

use model::{
    facts::rules::{Action, Backend, TableId},
    net::{Family, Hook},
};

use super::{
    Node, Opening, Owner, Stop, Traffic,
    raw::{self, Place},
};

const USER_CHAIN: &str = "DOCKER-USER";
const LASTING: &str = "Docker leaves DOCKER-USER alone when it restarts. A reboot empties it, so add this to what sets \
                       up the firewall at boot.";

pub static OWNER: Owner = Owner {
    publishes: Some("a port published by Docker"),
    allow,
    ..Owner::new("Docker", &["DOCKER", "docker-bridges"])
};

pub fn published_ports(node: &dyn Node, backend: Backend, family: Family) -> Vec<u16> {
    let rules =
        node.chain(TableId::new(backend, family, "nat").chain("DOCKER")).into_iter().flat_map(|chain| &chain.rules);
    let published = rules.filter(|rule| matches!(rule.action, Action::Dnat(_)));
    published.flat_map(|rule| &rule.ports).map(|range| *range.start()).collect()
}

fn allow(stop: &Stop, traffic: &Traffic) -> Option<Opening> {
    if stop.chain.table.backend == Backend::Nftables {
        return Some(Opening::advice(
            "Docker rewrites this table, so change the container's network or its published ports, or let marked \
             packets in with its setting bridge-accept-fwmark.",
        ));
    }
    in_user_chain(
        stop,
        traffic,
        Place::First,
        format!("Allow {traffic} in DOCKER-USER, which runs ahead of Docker's own rules."),
    )
}

/// For the policy of a FORWARD chain that Docker has its jump in.
pub(super) fn allow_past_policy(stop: &Stop, traffic: &Traffic) -> Option<Opening> {
    (stop.is_policy && stop.hook == Some(Hook::Forward) && stop.chain.table.backend != Backend::Nftables)
        .then_some(())?;
    let rules = &stop.node.chain(stop.chain.table.chain(USER_CHAIN))?.rules;
    // Until 28.2, Docker ends the chain with a RETURN.
    let place = if rules.last().is_some_and(|last| last.action == Action::Return) {
        Place::Before(rules.len())
    } else {
        Place::Last
    };
    let advice = format!(
        "Docker sets this policy when it turns forwarding on. Allow {traffic} in DOCKER-USER. From Docker 28, \
         \"ip-forward-no-drop\": true in /etc/docker/daemon.json keeps it from setting the policy at boot."
    );
    in_user_chain(stop, traffic, place, advice)
}

/// `None` if the packet does not come there, or if an accept there would skip the NetworkPolicies.
fn in_user_chain(stop: &Stop, traffic: &Traffic, place: Place, advice: String) -> Option<Opening> {
    let mut later = stop.base_jumps().skip_while(|chain| *chain != USER_CHAIN).peekable();
    later.peek()?;
    if later.filter_map(|chain| Owner::of(&stop.chain.table.chain(chain))).any(|owner| owner.enforces_policies) {
        return None;
    }
    let opening = raw::accept(stop.node, &stop.chain.table.chain(USER_CHAIN), place, stop.family, stop.hook, traffic);
    Some(Opening { advice, persistence: LASTING, ..opening })
}
