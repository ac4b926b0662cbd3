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
use netlink_bindings::{nftables::Request, traits::Pusher};
use smol_str::SmolStr;

use super::Reading;
use crate::{
    netlink::{self, Attributes, Socket, Writer},
    rulebook::nft::{decode_rule, header, is_loaded},
};

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_HANDLE: u16 = 4;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_HANDLE: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_COUNTERS: u16 = 8;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_COUNTER_PACKETS: u16 = 2;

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
    Writer(request.encode().as_vec_mut()).text(NFTA_TABLE_NAME, &table.name);
    let table_handle = netlink::dump(socket, &request, |(_, it)| Attributes(it.get_buf()).be64(NFTA_TABLE_HANDLE))?;
    let reading = |chain: &str, position, handle: u64, packets| Reading {
        place: RulePlace { chain: table.chain(chain), position },
        identity: BuildHasherDefault::<DefaultHasher>::new().hash_one((&table_handle, handle)),
        packets,
    };

    let mut request = Request::new().op_getrule_dump(&header(table.family));
    {
        let mut attributes = request.encode();
        let mut writer = Writer(attributes.as_vec_mut());
        writer.text(NFTA_RULE_TABLE, &table.name);
        chain.map(|chain| writer.text(NFTA_RULE_CHAIN, chain));
    }
    let mut lengths = HashMap::<SmolStr, usize>::new();
    let mut readings = netlink::dump(socket, &request, |(_, rule)| {
        let attributes = Attributes(rule.get_buf());
        let chain = attributes.text(NFTA_RULE_CHAIN)?;
        let position = *lengths.entry(chain.as_ref().into()).and_modify(|length| *length += 1).or_insert(1);
        let (packets, rule) = (packets_at_verdict(attributes)?, decode_rule(attributes, table.family));
        let handle = rule.handle.filter(|_| matches!(rule.action, Action::Drop | Action::Reject))?;
        Some(reading(&chain, Some(position), handle, packets))
    })?;

    // Only iptables gives a policy a counter.
    let base_chains = Hook::ALL.into_iter().map(Hook::name).filter(|name| chain.is_none_or(|chain| chain == *name));
    for name in base_chains.filter(|_| table.backend == Backend::IptablesNft) {
        let mut request = Request::new().op_getchain_do(&header(table.family));
        Writer(request.encode().as_vec_mut()).text(NFTA_CHAIN_TABLE, &table.name).text(NFTA_CHAIN_NAME, name);
        let policy = netlink::dump(socket, &request, |(_, chain)| {
            let chain = Attributes(chain.get_buf());
            chain.be32(NFTA_CHAIN_POLICY).filter(|policy| *policy == libc::NF_DROP as u32)?;
            let packets = chain.nested(NFTA_CHAIN_COUNTERS).be64(NFTA_COUNTER_PACKETS)?;
            Some(reading(name, None, chain.be64(NFTA_CHAIN_HANDLE)?, packets))
        });
        // A table has a chain for some hooks only.
        readings.extend(policy.unwrap_or_default());
    }
    Ok(readings)
}

/// A counter that stands before a match also counts the packets that the rule lets by.
fn packets_at_verdict(rule: Attributes) -> Option<u64> {
    rule.nested(NFTA_RULE_EXPRESSIONS).items().fold(None, |packets, expression| {
        match &*expression.text(NFTA_EXPR_NAME)? {
            "counter" => expression.nested(NFTA_EXPR_DATA).be64(NFTA_COUNTER_PACKETS),
            "immediate" | "log" | "reject" | "target" => packets,
            _ => None,
        }
    })
}
