//! Finds the Services in kube-proxy's rules, by its chain names and comments.

use std::{io, sync::Arc};

use model::{
    facts::{
        ObjectName,
        rules::{Backend, Chain, ProxyEntry, ProxyRules, Rule, Treatment},
    },
    net::{Address, Hook},
};
use smol_str::SmolStr;

pub const NAT_HOOKS: [Hook; 2] = [Hook::Prerouting, Hook::Output];

/// The rules that serve a destination, with its entries alone.
pub fn serving(proxies: &[Arc<ProxyRules>], destination: Address) -> Option<ProxyRules> {
    let is_for_it =
        |entry: &&ProxyEntry| entry.port == destination.port && entry.ip.is_none_or(|ip| ip == destination.ip);
    let narrowed = proxies.iter().map(|rules| ProxyRules {
        backend: rules.backend,
        hooked: rules.hooked.clone(),
        node_port_addresses: rules.node_port_addresses.clone(),
        excluded_addresses: rules.excluded_addresses,
        entries: rules.entries.iter().filter(is_for_it).cloned().collect(),
    });
    // A change of mode can leave an old set of rules behind.
    narrowed.min_by_key(|rules| (rules.entries.is_empty(), rules.hooked.is_empty()))
}

/// `chain` gives a chain by its table and name, from the kernel or from a dump.
pub fn from_iptables(
    backend: Backend,
    mut chain: impl FnMut(&str, &str) -> io::Result<Option<Arc<Chain>>>,
) -> io::Result<Option<ProxyRules>> {
    let Some(services) = chain("nat", "KUBE-SERVICES")? else { return Ok(None) };
    let to_node_ports = services.rules.iter().filter(|rule| rule.target() == Some("KUBE-NODEPORTS"));
    let excluded_addresses = to_node_ports.clone().find_map(|rule| rule.excluded_destination);
    let node_port_addresses = to_node_ports.map(|rule| rule.destination).collect();
    let mut rules =
        ProxyRules { backend, hooked: Vec::new(), node_port_addresses, excluded_addresses, entries: Vec::new() };
    for hook in NAT_HOOKS {
        rules.hooked.extend(chain("nat", hook.name())?.and_then(|base| base.jump_to("KUBE-SERVICES")).map(|_| hook));
    }
    for (table, name) in [
        ("nat", "KUBE-SERVICES"),
        ("nat", "KUBE-NODEPORTS"),
        ("filter", "KUBE-EXTERNAL-SERVICES"),
        ("filter", "KUBE-SERVICES"),
    ] {
        for rule in chain(table, name)?.iter().flat_map(|chain| &chain.rules) {
            let Some(mut entry) = rule_entry(rule, name == "KUBE-NODEPORTS") else { continue };
            // Before 1.24 the chain for local endpoints said itself that there were none.
            if let Some(local) = rule.target().filter(|target| target.starts_with("KUBE-XLB-"))
                && chain("nat", local)?.is_some_and(|local| {
                    local.rules.iter().any(|rule| treatment(rule) == Some(Treatment::NoLocalEndpoints))
                })
            {
                entry.treatment = Treatment::NoLocalEndpoints;
            }
            rules.entries.push(entry);
        }
    }
    rules.entries.dedup();
    Ok(Some(rules))
}

fn treatment(rule: &Rule) -> Option<Treatment> {
    let is_service_chain = |target: &str| {
        ["KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-XLB-"].iter().any(|prefix| target.starts_with(prefix))
    };
    match rule.comment.as_deref()? {
        comment if comment.ends_with(" has no endpoints") => Some(Treatment::NoEndpoints),
        comment if comment.ends_with(" has no local endpoints") => Some(Treatment::NoLocalEndpoints),
        _ => rule.target().is_some_and(is_service_chain).then_some(Treatment::Translate),
    }
}

fn rule_entry(rule: &Rule, is_node_port: bool) -> Option<ProxyEntry> {
    let (service, port_name) = service_in_comment(rule.comment.as_deref()?)?;
    let ip = rule.destination.filter(|_| !is_node_port).map(|network| network.addr());
    Some(ProxyEntry { service, port_name, ip, port: *rule.tcp_ports().first()?.start(), treatment: treatment(rule)? })
}

/// `namespace/name:port`, then maybe words. An unnamed port kept its colon before 1.19.
pub fn service_in_comment(comment: &str) -> Option<(ObjectName, Option<SmolStr>)> {
    let first = comment.split(' ').next()?;
    let (service, port) = first.split_once(':').unwrap_or((first, ""));
    Some((service.parse().ok()?, (!port.is_empty()).then(|| port.into())))
}

/// `kind-HASH-namespace/name/protocol/port`.
pub fn service_in_chain(chain: &str) -> Option<(ObjectName, Option<SmolStr>)> {
    let mut parts = chain.splitn(3, '-').nth(2)?.split('/');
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
