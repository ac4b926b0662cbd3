//! Reads nftables over netlink, and so iptables-nft and ebtables too.
//!
//! A rule is put into the words that its own tool would print, and the evaluator's parsers read those.

mod as_iptables;
mod as_nft;
mod cache;
mod expression;
mod load;
mod sets;
mod snapshot;

use std::io;

use model::facts::rules::{ChainId, TableFamily, TableId};
use netlink_bindings::nftables::{Nfgenmsg, Request};
use smol_str::SmolStr;

pub use self::{cache::Cache, snapshot::Snapshot};
use crate::{
    netlink::{self, Attributes, Socket},
    trace::TABLE_PREFIX,
};

pub const NFTA_RULE_CHAIN: u16 = 2;
pub const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;

pub fn header(family: TableFamily) -> Nfgenmsg {
    Nfgenmsg { nfgen_family: family as u8, ..Nfgenmsg::new() }
}

/// Whether nftables is in the kernel already. If it is not, a request would load its module.
pub fn is_loaded() -> bool {
    crate::node::modules::NF_TABLES.is_in_kernel()
}

/// `None` if what was asked about does not exist.
fn ask<T>(request: impl FnOnce() -> io::Result<T>) -> io::Result<Option<T>> {
    match is_loaded().then(request).transpose() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result,
    }
}

/// A number that changes with any rule.
pub fn generation(socket: &mut Socket) -> io::Result<u32> {
    let request = Request::new().op_getgen_do(&Nfgenmsg::new());
    let numbers = ask(|| netlink::dump(socket, &request, |(_, reply)| reply.get_id().ok()))?;
    Ok(numbers.into_iter().flatten().next().unwrap_or(0))
}

#[derive(Clone, Debug, PartialEq)]
pub struct ListedTable {
    pub family: TableFamily,
    pub name: SmolStr,
    /// A table that is loaded again gives its rules the same handles, but gets a new one itself.
    pub handle: u64,
    is_dormant: bool,
}

/// Without those that kptrace makes for tracing.
pub fn tables(socket: &mut Socket) -> io::Result<Vec<ListedTable>> {
    const NFTA_TABLE_FLAGS: u16 = 2;
    let request = Request::new().op_gettable_dump(&Nfgenmsg::new());
    let tables = ask(|| {
        netlink::dump(socket, &request, |(header, table)| {
            Some(ListedTable {
                family: TableFamily::from_number(header.nfgen_family)?,
                name: Some(netlink::name(table.get_name().ok()?)).filter(|name| !name.starts_with(TABLE_PREFIX))?,
                handle: table.get_handle().unwrap_or(0),
                is_dormant: Attributes(table.get_buf()).be32(NFTA_TABLE_FLAGS).is_some_and(|flags| flags & 1 != 0),
            })
        })
    })?;
    Ok(tables.unwrap_or_default())
}

pub fn has_flowtable() -> io::Result<bool> {
    let request = Request::new().op_getflowtable_dump(&Nfgenmsg::new());
    Ok(ask(|| netlink::dump(&mut Socket::new(), &request, |_| Some(())))?.is_some_and(|found| !found.is_empty()))
}

pub fn has_chain(socket: &mut Socket, ChainId { table, name }: &ChainId) -> io::Result<bool> {
    let mut request = Request::new().op_getchain_do(&header(table.family));
    request.encode().push_table_bytes(table.name.as_bytes()).push_name_bytes(name.as_bytes());
    Ok(ask(|| netlink::dump(socket, &request, |_| Some(())))?.is_some())
}

/// What `keep` makes of each rule of one chain, or of the whole table.
pub fn dump_rules<T>(
    socket: &mut Socket,
    table: &TableId,
    chain: Option<&str>,
    mut keep: impl FnMut(Attributes) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut request = Request::new().op_getrule_dump(&header(table.family));
    request.encode().push_table_bytes(table.name.as_bytes());
    let Some(chain) = chain else { return netlink::dump_long(&request, keep) };
    request.encode().push_chain_bytes(chain.as_bytes());
    netlink::dump(socket, &request, |(_, rule)| keep(Attributes(rule.get_buf())))
}

/// Each with its name and its own attributes.
pub fn expressions(rule: Attributes<'_>) -> impl Iterator<Item = (&[u8], Attributes<'_>)> {
    rule.nested(NFTA_RULE_EXPRESSIONS).items().map(named_expression)
}

fn named_expression(expression: Attributes<'_>) -> (&[u8], Attributes<'_>) {
    let name = expression.bytes(1).unwrap_or_default();
    (name.strip_suffix(&[0]).unwrap_or(name), expression.nested(2))
}

/// User data is a list of type, length and value, in which type 0 is the comment.
fn comment(mut data: &[u8]) -> Option<String> {
    while let [kind, length, rest @ ..] = data {
        let value;
        (value, data) = rest.split_at_checked(usize::from(*length))?;
        if *kind == 0 {
            return Some(model::text::from_c(value).into());
        }
    }
    None
}
