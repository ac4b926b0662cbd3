//! ebtables, whose tables are in nftables' bridge family. It cannot list them once nft has added a rule.

use model::{
    facts::rules::TableFamily,
    net::{Family, Hook},
};

use super::{Opening, Owner, Stop, Traffic};

pub static OWNER: Owner = Owner { claims, allow, ..Owner::new("ebtables", &[]) };

fn claims(stop: &Stop) -> bool {
    stop.chain.table.family == TableFamily::Bridge
        && ["filter", "nat"].contains(&stop.chain.table.name.as_str())
        && Hook::ALL.iter().any(|hook| hook.name() == stop.base_chain().name)
}

fn allow(stop: &Stop, traffic: &Traffic) -> Option<Opening> {
    let advice = format!("Allow {traffic} where the ebtables rules come from. Until then, this accepts only that.");
    let Traffic::Connection(connection) = traffic else { return Some(Opening::advice(advice)) };
    let (protocol, ip) = if stop.family == Family::Ipv4 { ("IPv4", "--ip") } else { ("IPv6", "--ip6") };
    let (table, chain, server) = (&stop.chain.table.name, stop.base_chain().name, connection.server);
    let (address, port) = if connection.is_reply { ("src", "sport") } else { ("dst", "dport") };
    let rule = format!(
        "{chain} -p {protocol} {ip}-{address} {} {ip}-proto {} {ip}-{port} {} -j ACCEPT",
        server.ip, connection.protocol, server.port
    );
    let commands = vec![(format!("ebtables -t {table} -I {rule}"), format!("ebtables -t {table} -D {rule}"))];
    Some(Opening { advice, commands, persistence: "Lasts until a reboot or a reload of the ebtables rules." })
}
