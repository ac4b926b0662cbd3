//! hostPorts, Docker's published ports, and whatever else a DNAT rule takes from the node.

use linux::rulebook::published::Published;
use model::{net::Family, text};
use rules::owner::Owner;

use super::{Kind, Role, Survey};

pub fn find(survey: &Survey) -> Vec<Role> {
    survey.rules.iter().flat_map(|rules| &rules.published).filter_map(|rule| describe(survey, rule)).collect()
}

/// `None` for a rule that is about other addresses than the node's.
fn describe(survey: &Survey, rule: &Published) -> Option<Role> {
    let family = rule.chain.table.family.ip_family();
    let is_covered = |ip: &std::net::IpAddr| {
        family.is_none_or(|family| family == Family::of(*ip))
            && rule.destination.is_none_or(|network| network.contains(ip))
    };
    let mut addresses: Vec<_> = survey.addresses.iter().copied().filter(is_covered).collect();
    addresses.extend(rule.destination.map(|network| network.addr()).filter(|ip| ip.is_loopback()));
    if addresses.is_empty() {
        return None;
    }
    let what = Owner::of(&rule.chain).and_then(|owner| owner.publishes).unwrap_or("a DNAT rule's port");
    let target = rule.target.map_or("another address or port".into(), |target| target.to_string());
    let place = match (rule.destination, family) {
        (None, Some(family)) => format!("every {family} address"),
        (None, None) => "the addresses that its rule names".into(),
        _ => text::list(&addresses),
    };
    let port = *rule.ports.start();
    let listener = survey.listeners_on(rule.protocol, port).find_map(|listener| survey.owners.get(&listener.socket));
    Some(Role {
        last_port: Some(*rule.ports.end()).filter(|last| *last != port),
        listener: listener.cloned(),
        families: Family::BOTH
            .into_iter()
            .filter(|family| addresses.iter().any(|ip| Family::of(*ip) == *family))
            .collect(),
        addresses,
        target: rule.target,
        brief: format!("{target}, {what}, on {place}"),
        summary: format!(
            "This is {what}, and no Service's: on {place}, rule {} of {} rewrites its destination (DNAT) to {target}. That rule may also ask for a source or a device.",
            rule.position, rule.chain
        ),
        ..Role::new(rule.protocol, port, Kind::HostPort)
    })
}
