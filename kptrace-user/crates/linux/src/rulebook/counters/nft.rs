//! The counters of nftables, and so of iptables-nft too.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
};

use model::{
    facts::{
        counter::RulePlace,
        rules::{Action, Backend, TableFamily, TableId},
    },
    net::Hook,
};
use netlink_bindings::nftables::{ExprOps, IterableRuleAttrs, Request};
use smol_str::SmolStr;

use super::Reading;
use crate::{
    netlink::{self, Socket},
    rulebook::nft::{decode_rule, dump_rules, header, is_loaded},
};

pub fn tables(socket: &mut Socket) -> io::Result<Vec<TableId>> {
    if !is_loaded() {
        return Ok(Vec::new());
    }
    netlink::dump(socket, &Request::new().op_gettable_dump(&Default::default()), |(header, table)| {
        let (family, name) = (TableFamily::from_number(header.nfgen_family)?, table.get_name().ok()?.to_str().ok()?);
        Some(TableId::in_kernel(family, name, Hook::Input.name()))
    })
}

/// Those of one chain, or of the whole table.
pub fn read(socket: &mut Socket, table: &TableId, chain: Option<&str>) -> io::Result<Vec<Reading>> {
    // A table that is loaded again gives its rules the same handles, but gets a new one itself.
    let mut request = Request::new().op_gettable_do(&header(table.family));
    request.encode().push_name_bytes(table.name.as_bytes());
    let table_handle = netlink::dump(socket, &request, |(_, it)| it.get_handle().ok())?;
    let reading = |chain: &str, position, handle: u64, packets| Reading {
        place: RulePlace { chain: table.chain(chain), position },
        identity: BuildHasherDefault::<DefaultHasher>::new().hash_one((&table_handle, handle)),
        packets,
    };

    let mut lengths = HashMap::<SmolStr, usize>::new();
    let mut readings = dump_rules(socket, table, chain, |chain, attributes| {
        let position = *lengths.entry(chain.into()).and_modify(|length| *length += 1).or_insert(1);
        let (packets, rule) = (packets_at_verdict(attributes)?, decode_rule(attributes, table.family));
        let handle = rule.handle.filter(|_| matches!(rule.action, Action::Drop | Action::Reject))?;
        Some(reading(chain, Some(position), handle, packets))
    })?;

    // Only iptables gives a policy a counter.
    let base_chains = Hook::ALL.into_iter().map(Hook::name).filter(|name| chain.is_none_or(|chain| chain == *name));
    for name in base_chains.filter(|_| table.backend == Backend::IptablesNft) {
        let mut request = Request::new().op_getchain_do(&header(table.family));
        request.encode().push_table_bytes(table.name.as_bytes()).push_name_bytes(name.as_bytes());
        let policy = netlink::dump(socket, &request, |(_, chain)| {
            chain.get_policy().ok().filter(|policy| *policy == libc::NF_DROP as u32)?;
            let packets = chain.get_counters().ok()?.get_packets().ok()?;
            Some(reading(name, None, chain.get_handle().ok()?, packets))
        });
        // A table has a chain for some hooks only.
        readings.extend(policy.unwrap_or_default());
    }
    Ok(readings)
}

/// A counter that stands before a match also counts the packets that the rule lets by.
fn packets_at_verdict(rule: IterableRuleAttrs) -> Option<u64> {
    rule.get_expressions().ok()?.get_elem().fold(None, |packets, expression| match expression.get_data() {
        Ok(ExprOps::Counter(counter)) => counter.get_packets().ok(),
        Ok(ExprOps::Immediate(_) | ExprOps::Log(_) | ExprOps::Reject(_) | ExprOps::Target(_)) => packets,
        _ => None,
    })
}
