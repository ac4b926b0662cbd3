//! Reads nftables over netlink, and so iptables-nft too.

mod rule;

use std::io;

use model::{
    facts::rules::{Action, Backend, Chain, ChainId, Rule, TableFamily, TableId},
    net::{Family, Hook},
};
use netlink_bindings::nftables::{IterableRuleAttrs, IterableSetelemAttrs, Nfgenmsg, Request};
use smol_str::SmolStr;

use crate::{
    netlink::{self, Socket},
    trace::TABLE_PREFIX,
};

pub use rule::decode as decode_rule;

pub fn header(family: TableFamily) -> Nfgenmsg {
    Nfgenmsg { nfgen_family: family as u8, ..Nfgenmsg::new() }
}

/// Whether nftables is in the kernel already. If it is not, a request would load its module.
pub fn is_loaded() -> bool {
    crate::node::modules::NF_TABLES.is_in_kernel()
}

/// What `keep` makes of each rule of one chain, or of the whole table, given its chain's name.
pub fn dump_rules<T>(
    socket: &mut Socket,
    table: &TableId,
    chain: Option<&str>,
    mut keep: impl FnMut(&str, IterableRuleAttrs) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut request = Request::new().op_getrule_dump(&header(table.family));
    request.encode().push_table_bytes(table.name.as_bytes());
    if let Some(chain) = chain {
        request.encode().push_chain_bytes(chain.as_bytes());
    }
    netlink::dump(socket, &request, |(_, rule)| keep(&rule.get_chain().ok()?.to_string_lossy(), rule))
}

pub struct Reader(Socket);

/// An element of a set, or of a map to verdicts.
pub struct Element {
    pub key: Vec<u8>,
    pub action: Action,
    pub comment: Option<String>,
}

impl Default for Reader {
    fn default() -> Self {
        Self(Socket::new())
    }
}

impl Reader {
    /// A number that changes with any rule.
    pub fn generation(&mut self) -> io::Result<u32> {
        let request = Request::new().op_getgen_do(&Nfgenmsg::new());
        let numbers = self.ask(|socket| netlink::dump(socket, &request, |(_, reply)| reply.get_id().ok()))?;
        Ok(numbers.into_iter().flatten().next().unwrap_or(0))
    }

    pub fn chain(&mut self, id: &ChainId) -> io::Result<Option<Chain>> {
        let mut request = Request::new().op_getchain_do(&header(id.table.family));
        request.encode().push_table_bytes(id.table.name.as_bytes()).push_name_bytes(id.name.as_bytes());
        let policies = self.ask(|socket| netlink::dump(socket, &request, |(_, reply)| reply.get_policy().ok()))?;
        let Some(policies) = policies else { return Ok(None) };
        let rules = self.rules(&id.table, Some(&id.name), |_, rule| Some(rule))?;
        Ok(Some(Chain { drops_by_policy: policies == [libc::NF_DROP as u32], rules }))
    }

    /// What `keep` makes of each rule, given its chain's name.
    pub fn rules<T>(
        &mut self,
        table: &TableId,
        chain: Option<&str>,
        keep: impl Fn(&str, Rule) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let rules = self.ask(|socket| {
            dump_rules(socket, table, chain, |chain, reply| keep(chain, rule::decode(reply, table.family)))
        })?;
        Ok(rules.unwrap_or_default())
    }

    /// `None` if there is no such set.
    pub fn elements(&mut self, table: &TableId, set: &str) -> io::Result<Option<Vec<Element>>> {
        let mut request = Request::new().op_getsetelem_dump(&header(table.family));
        request.encode().push_table_bytes(table.name.as_bytes()).push_set_bytes(set.as_bytes());
        let element = |item: IterableSetelemAttrs| {
            Some(Element {
                key: item.get_key().ok()?.get_value().ok()?.to_vec(),
                action: item.get_data().ok().and_then(rule::verdict).unwrap_or_default(),
                comment: item.get_userdata().ok().and_then(rule::comment),
            })
        };
        let pages = self.ask(|socket| {
            netlink::dump(socket, &request, |(_, reply)| {
                Some(reply.get_elements().ok()?.get_elem().filter_map(element).collect::<Vec<_>>())
            })
        })?;
        Ok(pages.map(|pages| pages.into_iter().flatten().collect()))
    }

    pub fn base_chains(&mut self, family: Family) -> io::Result<Vec<(ChainId, Hook)>> {
        let mut chains = Vec::new();
        for table_family in [family.into(), TableFamily::Inet] {
            let mut has_others = false;
            // The kernel lists chains only by family, and kube-proxy may have a hundred thousand.
            for name in self.tables(table_family)? {
                let table = TableId::in_kernel(table_family, &name, Hook::Input.name());
                match table.backend {
                    Backend::IptablesNft => chains.extend(Hook::ALL.map(|hook| (table.chain(hook.name()), hook))),
                    _ if name == "kube-proxy" => chains.push((table.chain("nat-prerouting"), Hook::Prerouting)),
                    _ => has_others = true,
                }
            }
            if has_others {
                let others = self.others_base_chains(table_family)?.into_iter();
                chains.extend(others.filter_map(|(id, hook)| Some((id, *Hook::ALL.get(hook as usize)?))));
            }
        }
        Ok(chains)
    }

    /// Their names, without the tables that kptrace makes for tracing.
    pub fn tables(&mut self, family: TableFamily) -> io::Result<Vec<SmolStr>> {
        let request = Request::new().op_gettable_dump(&header(family));
        let tables =
            self.ask(|socket| netlink::dump(socket, &request, |(_, reply)| reply.get_name().ok().map(netlink::name)))?;
        Ok(tables.into_iter().flatten().filter(|name| !name.starts_with(TABLE_PREFIX)).collect())
    }

    /// Those that are neither iptables' nor kube-proxy's, each with the number of its hook.
    pub fn native_base_chains(&mut self, family: TableFamily) -> io::Result<Vec<(ChainId, u32)>> {
        // A native chain may stand in a table that has one of iptables' names.
        let has_others = self.tables(family)?.iter().any(|name| name != "kube-proxy");
        if has_others { self.others_base_chains(family) } else { Ok(Vec::new()) }
    }

    fn others_base_chains(&mut self, family: TableFamily) -> io::Result<Vec<(ChainId, u32)>> {
        let request = Request::new().op_getchain_dump(&header(family));
        let chains = self.ask(|socket| {
            netlink::dump(socket, &request, |(_, reply)| {
                let hook = reply.get_hook().ok()?.get_num().ok()?;
                let (table, name) = (netlink::name(reply.get_table().ok()?), netlink::name(reply.get_name().ok()?));
                let table = TableId::in_kernel(family, &table, &name);
                let is_others = table.backend == Backend::Nftables
                    && table.name != "kube-proxy"
                    && !table.name.starts_with(TABLE_PREFIX);
                is_others.then(|| (table.chain(&name), hook))
            })
        })?;
        Ok(chains.unwrap_or_default())
    }

    /// `None` if what was asked about does not exist.
    fn ask<T>(&mut self, request: impl FnOnce(&mut Socket) -> io::Result<T>) -> io::Result<Option<T>> {
        if !is_loaded() {
            return Ok(None);
        }
        match request(&mut self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }
}
