//! Writes the command that lets this attempt's traffic past a chain, and no other traffic.

use model::{
    event::{Conntrack, PacketEvent, TunnelKind},
    facts::rules::{Backend, ChainId, TableFamily},
    net::{Family, Hook},
    report::Fix,
    text,
};

use super::case::Case;

pub const UNTIL_RELOAD: &str = "Lasts until a reboot or a reload of the firewall.";

/// Gives `fix` the command that puts `rule` at the head of `chain`.
pub fn insert_iptables(case: &Case, fix: Fix, chain: &ChainId, rule: &str) -> Fix {
    let (backend, family) = (chain.table.backend, chain.table.family.ip_family().unwrap_or(case.family()));
    let program = case.facts.iptables((backend, family)).known().cloned().unwrap_or_else(|| backend.program(family));
    let table = match chain.table.name.as_str() {
        "filter" => String::new(),
        name => format!(" -t {}", text::word(name)),
    };
    let chain = text::word(&chain.name);
    fix.command(format!("{program}{table} -I {chain} {rule}"), format!("{program}{table} -D {chain} {rule}"))
}

/// How to allow `what` for good, given whose chain stopped it.
pub fn advice(what: &str, owner: Option<&str>, is_forwarded: bool) -> String {
    let how = match owner {
        Some("ufw") if is_forwarded => "with ufw route allow",
        Some("ufw") => "with ufw allow",
        Some("firewalld") => "in firewalld's permanent configuration",
        Some("Docker") => "in DOCKER-USER",
        _ => "in the firewall's own configuration",
    };
    format!("Allow {what} {how}. Until then, this accepts only such traffic as this attempt's.")
}

/// A fix that accepts, at the head of `chain`, packets such as the one in `event`.
pub fn allow(case: &Case, chain: &ChainId, event: &PacketEvent, summary: String) -> Fix {
    let fix = Fix::new(summary);
    let (iptables_match, nft_match) = matches(case, event, chain);
    match chain.table.backend {
        Backend::Nftables if [&chain.table.name, &chain.name].iter().all(|name| text::is_plain_name(name)) => {
            let place = format!("{} {} {}", chain.table.family, chain.table.name, chain.name);
            let label = format!("allow-{}-{}", case.destination().port, case.attempt.sequence % 1000);
            let handle = format!("$(nft -a list chain {place} | sed -n 's/.*\"{label}\" # handle //p')");
            fix.command(
                format!("nft insert rule {place} {nft_match} accept comment {label}"),
                format!("nft delete rule {place} handle {handle}"),
            )
            .lasting(UNTIL_RELOAD)
        }
        Backend::Nftables => fix,
        _ => insert_iptables(case, fix, chain, &format!("{iptables_match} -j ACCEPT")).lasting(UNTIL_RELOAD),
    }
}

/// The same match for iptables and for nft.
fn matches(case: &Case, event: &PacketEvent, chain: &ChainId) -> (String, String) {
    let tuple = event.outermost();
    let ip = if tuple.source.ip.is_ipv4() { "ip" } else { "ip6" };
    let has_entry =
        !matches!(event.conntrack, Conntrack::None | Conntrack::Untracked) && chain.table.family != TableFamily::Bridge;
    match event.tunnel.map(|tunnel| tunnel.kind) {
        Some(kind) => {
            let (from, to, port) = (tuple.source.ip, tuple.destination.ip, tuple.destination.port);
            let protocol = if case.family() == Family::Ipv4 { 4 } else { 41 };
            let (iptables, nft) = match kind {
                TunnelKind::Ipip => (format!("-p {protocol}"), format!("meta l4proto {protocol}")),
                _ => (format!("-p udp --dport {port}"), format!("udp dport {port}")),
            };
            (format!("-s {from} -d {to} {iptables}"), format!("{ip} saddr {from} {ip} daddr {to} {nft}"))
        }
        // A dump does not show the node's address. Each of these matches leaves out a connection between two pods.
        None if case.destination().ip.is_unspecified() => {
            let port = case.destination().port;
            match case.transmission.dnat {
                Some(_) => (
                    format!("-p tcp -m conntrack --ctstate DNAT --ctorigdstport {port}"),
                    format!("meta l4proto tcp ct status dnat ct original proto-dst {port}"),
                ),
                None if chain.name == Hook::Input.name() => {
                    (format!("-p tcp --dport {port}"), format!("tcp dport {port}"))
                }
                None => (
                    format!("-p tcp --dport {port} -m addrtype --dst-type LOCAL"),
                    format!("tcp dport {port} fib daddr type local"),
                ),
            }
        }
        // One match on the connection covers both directions, on either side of the NAT.
        None if has_entry => {
            let (address, port) = (case.destination().ip, case.destination().port);
            (
                format!("-p tcp -m conntrack --ctorigdst {address} --ctorigdstport {port}"),
                format!("meta l4proto tcp ct original {ip} daddr {address} ct original proto-dst {port}"),
            )
        }
        None => {
            let (side, server) = if event.packet.is_reply() { ('s', tuple.source) } else { ('d', tuple.destination) };
            let (address, port) = (server.ip, server.port);
            (
                format!("-{side} {address} -p tcp --{side}port {port}"),
                format!("{ip} {side}addr {address} tcp {side}port {port}"),
            )
        }
    }
}
