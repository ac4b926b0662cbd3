//! Fixes as plain rules of iptables or nft, where no program is known to keep the firewall.

use model::{
    facts::rules::{Backend, ChainId, TableFamily},
    net::{Family, Hook},
    text,
};

use super::{Connection, Node, Opening, Stop, Traffic, Tunnel};

pub const UNTIL_RELOAD: &str = "Lasts until a reboot or a reload of the firewall. To keep it, add it to the file that \
                                loads these rules, such as /etc/iptables/rules.v4 or /etc/sysconfig/iptables.";
const UNTIL_NFT_RELOAD: &str = "Lasts until a reboot or a reload of the firewall. To keep it, add it to the file that \
                                loads this table, such as /etc/nftables.conf.";

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    First,
    /// Ahead of the rule at this position, which counts from 1.
    Before(usize),
    Last,
}

/// The commands that add a rule of iptables, and delete it.
pub fn iptables(node: &dyn Node, chain: &ChainId, place: Place, rule: &str) -> (String, String) {
    let table =
        if chain.table.name == "filter" { String::new() } else { format!(" -t {}", text::word(&chain.table.name)) };
    let (program, chain) = (node.iptables(chain) + &table, text::word(&chain.name));
    let add = match place {
        Place::First | Place::Before(1) => format!("-I {chain}"),
        Place::Before(position) => format!("-I {chain} {position}"),
        Place::Last => format!("-A {chain}"),
    };
    (format!("{program} {add} {rule}"), format!("{program} -D {chain} {rule}"))
}

pub(super) fn allow(stop: &Stop, traffic: &Traffic) -> Opening {
    // An accept at the end leaves every other rule in force, those of NetworkPolicies too. Ahead of a rule, it
    // covers the reply as well if it is in the base chain, but in mangle and raw that would skip marking.
    let (chain, place) = match stop.excerpt {
        _ if stop.is_policy => (stop.chain.clone(), Place::Last),
        Some(excerpt) if stop.is_end_of_base_chain() => (stop.chain.clone(), Place::Before(excerpt.position)),
        _ if matches!(stop.chain.table.name.as_str(), "mangle" | "raw") => (stop.chain.clone(), Place::First),
        _ => (stop.base_chain(), Place::First),
    };
    let advice = format!("Allow {traffic} in the firewall's own configuration. Until then, this accepts only that.");
    Opening { advice, ..accept(stop.node, &chain, place, stop.family, stop.hook, traffic) }
}

/// It has no advice.
pub fn accept(
    node: &dyn Node,
    chain: &ChainId,
    place: Place,
    family: Family,
    hook: Option<Hook>,
    traffic: &Traffic,
) -> Opening {
    accept_each(node, chain, place, matches(traffic, family, hook, chain.table.family))
}

/// For the ICMP errors that say that a packet was too big, at the head of `chain`. It has no advice.
pub fn accept_too_big(node: &dyn Node, chain: &ChainId, family: Family) -> Opening {
    let (iptables, nft) = match family {
        Family::Ipv4 => ("-p icmp --icmp-type fragmentation-needed", "icmp type destination-unreachable icmp code 4"),
        Family::Ipv6 => ("-p icmpv6 --icmpv6-type packet-too-big", "icmpv6 type packet-too-big"),
    };
    let matches = Matches { iptables: iptables.into(), nft: nft.into(), label: "too-big".into() };
    accept_each(node, chain, Place::First, vec![matches])
}

fn accept_each(node: &dyn Node, chain: &ChainId, place: Place, matches: Vec<Matches>) -> Opening {
    let matches = matches.into_iter();
    if chain.table.backend != Backend::Nftables {
        let commands = matches.map(|it| iptables(node, chain, place, &format!("{} -j ACCEPT", it.iptables)));
        return Opening { advice: String::new(), commands: commands.collect(), persistence: UNTIL_RELOAD };
    }
    let at = format!("{} {} {}", chain.table.family, chain.table.name, chain.name);
    let add = match place {
        Place::First => format!("insert rule {at}"),
        Place::Before(position) => format!("insert rule {at} index {}", position - 1),
        Place::Last => format!("add rule {at}"),
    };
    let commands = matches.map(|Matches { nft, label, .. }| {
        let handle = format!("$(nft -a list chain {at} | sed -n 's/.*\"allow-{label}\" # handle //p' | head -n 1)");
        (format!("nft {add} {nft} accept comment allow-{label}"), format!("nft delete rule {at} handle {handle}"))
    });
    // nft joins its arguments and parses them again, so it would read any other name as a command.
    let is_safe = text::is_plain_name(&chain.table.name) && text::is_plain_name(&chain.name);
    Opening { advice: String::new(), commands: commands.filter(|_| is_safe).collect(), persistence: UNTIL_NFT_RELOAD }
}

/// The same matches for both tools.
struct Matches {
    iptables: String,
    nft: String,
    /// nft deletes a rule only by its handle, which this comment helps to find.
    label: String,
}

/// One for each rule that the traffic needs.
fn matches(traffic: &Traffic, family: Family, hook: Option<Hook>, table: TableFamily) -> Vec<Matches> {
    let ip = if family == Family::Ipv4 { "ip" } else { "ip6" };
    let new = |iptables, nft, label: &str| Matches { iptables, nft, label: label.into() };
    match traffic {
        Traffic::Cluster { pods, has_services } => {
            let of_pods = pods.iter().flat_map(|pods| {
                [('s', "from-pods"), ('d', "to-pods")]
                    .map(|(side, label)| new(format!("-{side} {pods}"), format!("{ip} {side}addr {pods}"), label))
            });
            let of_services = || new("-m conntrack --ctstate DNAT".into(), "ct status dnat".into(), "services");
            of_pods.chain(has_services.then(of_services)).collect()
        }
        Traffic::Tunnel(Tunnel { protocol, port, peers, is_outgoing }) => {
            let (iptables, nft) = match port {
                Some(port) => (format!("-p udp --dport {port}"), format!("udp dport {port}")),
                None => (format!("-p {protocol}"), format!("meta l4proto {protocol}")),
            };
            let side = if *is_outgoing { 'd' } else { 's' };
            let to_peer =
                |peer| new(format!("-{side} {peer} {iptables}"), format!("{ip} {side}addr {peer} {nft}"), "tunnel");
            peers.iter().map(to_peer).collect()
        }
        Traffic::Connection(connection) => {
            let (iptables, nft) = of_connection(connection, ip, hook, table);
            vec![new(iptables, nft, &connection.asked.port.to_string())]
        }
    }
}

fn of_connection(connection: &Connection, ip: &str, hook: Option<Hook>, table: TableFamily) -> (String, String) {
    let has_entry = connection.is_tracked && !matches!(table, TableFamily::Bridge | TableFamily::Netdev);
    let (protocol, address, port) = (connection.protocol, connection.asked.ip, connection.asked.port);
    match (address.is_unspecified(), has_entry) {
        // A dump does not show the node's address. Each of these matches leaves out a connection between two pods.
        (true, _) if connection.is_translated => (
            format!("-p {protocol} -m conntrack --ctstate DNAT --ctorigdstport {port}"),
            format!("meta l4proto {protocol} ct status dnat ct original proto-dst {port}"),
        ),
        (true, _) if matches!(hook, Some(Hook::Input) | None) => {
            (format!("-p {protocol} --dport {port}"), format!("{protocol} dport {port}"))
        }
        (true, _) => (
            format!("-p {protocol} --dport {port} -m addrtype --dst-type LOCAL"),
            format!("{protocol} dport {port} fib daddr type local"),
        ),
        // One match on the connection covers both directions, on either side of the NAT.
        (false, true) => (
            format!("-p {protocol} -m conntrack --ctorigdst {address} --ctorigdstport {port}"),
            format!("meta l4proto {protocol} ct original {ip} daddr {address} ct original proto-dst {port}"),
        ),
        (false, false) => {
            let (side, address, port) =
                (if connection.is_reply { 's' } else { 'd' }, connection.server.ip, connection.server.port);
            (
                format!("-{side} {address} -p {protocol} --{side}port {port}"),
                format!("{ip} {side}addr {address} {protocol} {side}port {port}"),
            )
        }
    }
}
