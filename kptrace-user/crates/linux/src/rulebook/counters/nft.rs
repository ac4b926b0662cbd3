//! The counters of nftables, and so of iptables-nft too.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
};

use model::{
    facts::{
        counter::RulePlace,
        rules::{Backend, TableId},
    },
    net::Hook,
};
use netlink_bindings::nftables::Request;
use smol_str::SmolStr;

use super::Reading;
use crate::{
    netlink::{self, Attributes, Socket},
    rulebook::nft::{self, NFTA_RULE_CHAIN, NFTA_RULE_HANDLE, dump_rules, expressions, generation, header},
};

pub fn tables(socket: &mut Socket) -> io::Result<Vec<TableId>> {
    Ok(nft::tables(socket)?
        .iter()
        .map(|table| TableId::in_kernel(table.family, &table.name, Hook::Input.name()))
        .collect())
}

/// The rule's count, if it has one. `None` if the rules have changed since that generation.
pub fn read_one(socket: &mut Socket, place: &RulePlace, (known, handle): (u32, u64)) -> Option<Option<u64>> {
    let mut request = Request::new().op_getrule_do(&header(place.chain.table.family));
    request
        .encode()
        .push_table_bytes(place.chain.table.name.as_bytes())
        .push_chain_bytes(place.chain.name.as_bytes())
        .push_handle(handle);
    let mut counts =
        netlink::dump(socket, &request, |(_, rule)| packets_at_verdict(Attributes(rule.get_buf()))).ok()?;
    counts.pop().filter(|_| generation(socket).ok() == Some(known))
}

/// Those of one chain, or of the whole table.
pub fn read(socket: &mut Socket, table: &TableId, chain: Option<&str>) -> io::Result<Vec<Reading>> {
    let before = generation(socket)?;
    // A table that is loaded again gives its rules the same handles, but gets a new one itself.
    let mut request = Request::new().op_gettable_do(&header(table.family));
    request.encode().push_name_bytes(table.name.as_bytes());
    let table_handle = netlink::dump(socket, &request, |(_, it)| it.get_handle().ok())?;
    let reading = |chain: &str, position: Option<usize>, handle: u64, packets| Reading {
        place: RulePlace { chain: table.chain(chain), position },
        identity: BuildHasherDefault::<DefaultHasher>::new().hash_one((&table_handle, handle)),
        packets,
        handle: position.map(|_| (before, handle)),
    };

    let mut lengths = HashMap::<SmolStr, usize>::new();
    let mut readings = dump_rules(socket, table, chain, |rule| {
        let chain = rule.text(NFTA_RULE_CHAIN)?;
        let position = *lengths.entry(chain.as_ref().into()).and_modify(|length| *length += 1).or_insert(1);
        Some(reading(&chain, Some(position), rule.be64(NFTA_RULE_HANDLE)?, packets_at_verdict(rule)?))
    })?;

    // Only iptables gives a policy a counter.
    let base_chains = Hook::ALL.into_iter().map(Hook::name).filter(|name| chain.is_none_or(|chain| chain == *name));
    for name in base_chains.filter(|_| table.backend == Backend::IptablesNft) {
        let mut request = Request::new().op_getchain_do(&header(table.family));
        request.encode().push_table_bytes(table.name.as_bytes()).push_name_bytes(name.as_bytes());
        let policy = netlink::dump(socket, &request, |(_, chain)| {
            chain.get_policy().ok().filter(|policy| *policy == libc::NF_DROP as u32)?;
            let packets = chain.get_counters().ok()?.get_packets().ok()?;
            Some(reading(name, None, chain.get_handle().ok()?, Some(packets)))
        });
        // A table has a chain for some hooks only.
        readings.extend(policy.unwrap_or_default());
    }
    // A table that was loaded again in the meantime would pass for the old one.
    match generation(socket)? == before
        || netlink::dump(socket, &request, |(_, it)| it.get_handle().ok())? == table_handle
    {
        true => Ok(readings),
        false => Err(io::ErrorKind::Interrupted.into()),
    }
}

/// `None` for a rule that cannot drop or reject, and `None` inside for one without a counter of that. A counter
/// that stands before a match, or before a verdict map, also counts the packets that the rule lets by.
fn packets_at_verdict(rule: Attributes) -> Option<Option<u64>> {
    let (mut packets, mut stops) = (None, false);
    for (name, data) in expressions(rule) {
        match name {
            b"counter" => packets = data.be64(2),
            b"log" => {}
            b"reject" => stops = true,
            b"target" => stops = data.text(1).is_some_and(|name| name == "REJECT"),
            b"immediate" => stops = data.nested(2).nested(2).be32(1) == Some(libc::NF_DROP as u32),
            _ => (packets, stops) = (None, name == b"lookup" && data.be32(3) == Some(libc::NFT_REG_VERDICT as u32)),
        }
    }
    stops.then_some(packets)
}
