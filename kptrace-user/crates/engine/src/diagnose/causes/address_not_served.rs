use std::net::{Ipv4Addr, Ipv6Addr};

use crate::diagnose::ipvs;
use model::{
    facts::{cluster::Role, rules::Backend},
    net::{Address, Family},
    text,
};

use super::*;

pub const FINDERS: &[Finder] = &[Finder::misdirects(Stage::ServiceMatch, find)];

fn find(case: &Case) -> Option<Cause> {
    if case.transmission.dnat.is_some() {
        return None;
    }
    other_family(case).or_else(|| other_address(case)).or_else(|| no_virtual_service(case))
}

fn no_virtual_service(case: &Case) -> Option<Cause> {
    let is_node_port = match &case.intent {
        Some(_) => case.untranslated()?.role == Role::NodePort,
        None => !case.may_have_worked() && case.server().is_some() && case.is_for_node(),
    };
    let balancing =
        ipvs::balancing(case).filter(|it| is_node_port && it.service.is_none() && !it.elsewhere.is_empty())?;
    let Address { ip, port } = case.destination();
    let whose = case.intent.as_ref().map(|intent| format!(" of {}", intent.service.name)).unwrap_or_default();
    let summary = format!("IPVS serves NodePort {port}{whose}, but has no virtual service for it on the address {ip}.");
    let evidence = format!("It has one on {}.", text::list(&balancing.elsewhere));
    let advice = "Connect to an address that is served. kube-proxy takes up a new address at its next sync, \
                  unless it is loopback or outside its nodePortAddresses (--nodeport-addresses).";
    Some(Cause::new(CauseCode::AddressNotServed, Certainty::Observed, summary).because(evidence).fix(Fix::new(advice)))
}

fn other_family(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let (port, family) = (case.destination().port, case.family());
    let (name, evidence) = match &case.intent {
        Some(_) => {
            let service = case.untranslated()?.port.filter(|service| service.role == Role::NodePort)?;
            if service.families.is_empty() || service.families.contains(&family) {
                return None;
            }
            (&service.name, format!("The Service's ipFamilies are {}.", text::list(&service.families)))
        }
        None if case.may_have_worked() || case.server().is_none() || !case.is_for_node() => return None,
        None => {
            let ip = if family == Family::Ipv4 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
            let entry = case.facts.proxy(Address { ip, port }).known()?.as_ref()?.entries.first()?;
            (&entry.service, format!("kube-proxy has {} rules for this port, and no {family} ones.", Family::of(ip)))
        }
    };
    let summary =
        format!("{name} serves NodePort {port}, but not over {family}, so no rule translates this {request}.");
    let fix = Fix::new(
        "Connect to the node's address of the other family, or make the Service dual-stack (spec.ipFamilyPolicy: PreferDualStack).",
    );
    Some(Cause::new(CauseCode::AddressNotServed, Certainty::Observed, summary).because(evidence).fix(fix))
}

fn other_address(case: &Case) -> Option<Cause> {
    let intent = case.untranslated().filter(|intent| intent.role == Role::NodePort)?;
    let (Address { ip, port }, proxy) = (case.destination(), case.proxy()?);
    case.entry().filter(|_| proxy.hooked.contains(&case.nat_hook()))?;
    let is_unserved_loopback = ip.is_loopback() && (ip.is_ipv6() || proxy.backend == Backend::Nftables);
    let evidence = match &proxy.node_port_addresses {
        _ if is_unserved_loopback => format!("kube-proxy's {} rules serve no NodePort on {ip}.", proxy.backend),
        _ if let Some(excluded) = proxy.excluded_addresses.filter(|excluded| excluded.contains(&ip)) => {
            format!("kube-proxy's rules leave out {excluded}, as --iptables-localhost-nodeports=false makes them do.")
        }
        Some(served) if !served.is_empty() && !served.iter().any(|network| network.contains(&ip)) => {
            let served = served.iter().map(|network| {
                if network.prefix_len() == network.max_prefix_len() {
                    network.addr().to_string()
                } else {
                    network.to_string()
                }
            });
            format!("kube-proxy's rules serve NodePorts only on {}.", text::list(served))
        }
        _ => return None,
    };
    let summary = format!(
        "The rules for {} are in place, but kube-proxy does not serve NodePort {port} on {}.",
        intent.service.name,
        if ip.is_unspecified() { "this address".into() } else { format!("the address {ip}") }
    );
    let advice = if ip.is_loopback() {
        "Connect to the node's own address instead of loopback."
    } else {
        "Connect to an address that is served, or add this one's network to kube-proxy's nodePortAddresses \
         (--nodeport-addresses) and restart it. In nftables mode the default is the node's primary address alone."
    };
    Some(Cause::new(CauseCode::AddressNotServed, Certainty::Observed, summary).because(evidence).fix(Fix::new(advice)))
}
