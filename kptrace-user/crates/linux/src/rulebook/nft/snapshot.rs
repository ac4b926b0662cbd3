//! The tables of one generation. Their chains and sets are read as the evaluator comes to them, and nothing
//! is ever given out that belongs to another generation.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::Duration,
};

use model::{
    facts::rules::{Backend, TableFamily, TableId},
    net::{Family, Hook},
    time::Moment,
};
use netlink_bindings::nftables::Request;
use rules::{BaseChain, ChainText, SetText, Site, Source, Table, rule::SetId};
use smol_str::SmolStr;

use super::{
    ListedTable, NFTA_RULE_CHAIN, NFTA_RULE_HANDLE, NFTA_RULE_USERDATA, as_iptables, as_nft, comment, dump_rules,
    expression, generation, has_chain, header, sets,
};
use crate::netlink::{self, Attributes, Socket};

/// Elements expire, and packets may add them, without a new generation.
const TIMEOUTS_HOLD_FOR: Duration = Duration::from_secs(1);

pub struct Snapshot {
    pub generation: u32,
    /// When this generation was first seen.
    pub since: Moment,
    listed: Vec<ListedTable>,
    tables: Mutex<HashMap<TableFamily, Vec<Arc<Table>>>>,
    reading: Arc<Reading>,
}

/// What the tables of one snapshot share.
struct Reading {
    generation: u32,
    socket: Mutex<Socket>,
    failure: OnceLock<(io::ErrorKind, String)>,
    /// When a set with timeouts was first read.
    timeouts_read_at: OnceLock<Moment>,
}

impl Snapshot {
    pub(super) fn new(generation: u32, since: Moment, listed: Vec<ListedTable>) -> Self {
        let (failure, timeouts_read_at) = Default::default();
        let reading = Reading { generation, socket: Socket::new().into(), failure, timeouts_read_at };
        Self { generation, since, listed, tables: Mutex::default(), reading: reading.into() }
    }

    /// Those that see packets of `family`.
    pub fn tables(&self, family: Family) -> Vec<Arc<Table>> {
        let mut tables = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        let families = [family.into(), TableFamily::Inet, TableFamily::Netdev, TableFamily::Bridge];
        families
            .into_iter()
            .flat_map(|family| tables.entry(family).or_insert_with(|| self.read_tables(family)).clone())
            .collect()
    }

    /// Fails if anything could not be read. The kind is `Interrupted` if the rules have changed.
    pub fn check(&self) -> io::Result<()> {
        self.reading.failure.get().map_or(Ok(()), |(kind, words)| Err(io::Error::new(*kind, words.as_str())))
    }

    pub(super) fn is_usable(&self) -> bool {
        self.check().is_ok()
            && self.reading.timeouts_read_at.get().is_none_or(|at| host::now().since(*at) < TIMEOUTS_HOLD_FOR)
    }

    fn read_tables(&self, family: TableFamily) -> Vec<Arc<Table>> {
        let listed: Vec<_> = self.listed.iter().filter(|table| table.family == family).collect();
        let bases = if listed.is_empty() { None } else { self.reading.run(|_| base_chains(family)) };
        let table = |ListedTable { name, is_dormant, .. }: &ListedTable| {
            let own = bases.iter().flatten().filter(|(table, _)| table == name && !is_dormant);
            let own: Vec<_> = own.map(|(_, base)| base.clone()).collect();
            let is_of_xtables = |base: &BaseChain| Hook::ALL.iter().any(|hook| hook.name() == base.name);
            let has_xtables_name = TableId::IPTABLES_NAMES.contains(&name.as_str()) || name == "broute";
            let source = KernelTable {
                id: TableId { backend: Backend::Nftables, family, name: name.clone() },
                is_of_xtables: has_xtables_name
                    && (family.ip_family().is_some() || family == TableFamily::Bridge)
                    && (own.is_empty() || own.iter().any(is_of_xtables)),
                native_bases: own.iter().filter(|base| !is_of_xtables(base)).map(|base| base.name.clone()).collect(),
                reading: self.reading.clone(),
            };
            Arc::new(Table::new(name, Some(family), Some(Backend::Nftables), own, source))
        };
        listed.into_iter().map(table).collect()
    }
}

impl Reading {
    fn run<T>(&self, read: impl FnOnce(&mut Socket) -> io::Result<T>) -> Option<T> {
        self.run_on(&mut self.socket.lock().unwrap_or_else(PoisonError::into_inner), read)
    }

    /// `None` if it fails, or if the rules have changed.
    fn run_on<T>(&self, socket: &mut Socket, read: impl FnOnce(&mut Socket) -> io::Result<T>) -> Option<T> {
        let result = self.failure.get().is_none().then(|| read(socket))?;
        let checked = generation(socket).and_then(|now| match now == self.generation {
            true => result,
            false => Err(io::Error::new(io::ErrorKind::Interrupted, "the rules keep changing")),
        });
        checked.inspect_err(|error| _ = self.failure.set((error.kind(), error.to_string()))).ok()
    }
}

/// Each with its table's name. The kernel lists chains only by family.
fn base_chains(family: TableFamily) -> io::Result<Vec<(SmolStr, BaseChain)>> {
    const NFTA_CHAIN_TABLE: u16 = 1;
    const NFTA_CHAIN_NAME: u16 = 3;
    const NFTA_CHAIN_HOOK: u16 = 4;
    const NFTA_CHAIN_POLICY: u16 = 5;
    const NFTA_CHAIN_TYPE: u16 = 7;
    const NFTA_HOOK_HOOKNUM: u16 = 1;
    const NFTA_HOOK_PRIORITY: u16 = 2;
    const NFTA_HOOK_DEV: u16 = 3;
    const NFTA_HOOK_DEVS: u16 = 4;
    netlink::dump_long(&Request::new().op_getchain_dump(&header(family)), |chain| {
        let hook = chain.nested(NFTA_CHAIN_HOOK);
        let site = match (family, hook.be32(NFTA_HOOK_HOOKNUM)?) {
            (TableFamily::Netdev, 0) | (TableFamily::Inet, 5) => Site::Ingress,
            (TableFamily::Netdev, _) => Site::Egress,
            (_, number) => Site::Hook(*Hook::ALL.get(number as usize)?),
        };
        let devices = hook.nested(NFTA_HOOK_DEVS).items().map(|name| model::text::from_c(name.0));
        let base = BaseChain {
            name: chain.text(NFTA_CHAIN_NAME)?.into(),
            site,
            priority: hook.be32(NFTA_HOOK_PRIORITY)? as i32,
            is_nat: chain.text(NFTA_CHAIN_TYPE).is_some_and(|kind| kind == "nat"),
            devices: devices.chain(hook.text(NFTA_HOOK_DEV)).map(Into::into).collect(),
            drops_by_policy: chain.be32(NFTA_CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        };
        Some((chain.text(NFTA_CHAIN_TABLE)?.into(), base))
    })
}

struct KernelTable {
    id: TableId,
    /// Whether iptables or ebtables made it.
    is_of_xtables: bool,
    native_bases: Vec<SmolStr>,
    reading: Arc<Reading>,
}

impl KernelTable {
    fn text(&self, socket: &mut Socket, chain: &str, rule: Attributes) -> String {
        let mut failure = None;
        let mut inline =
            |id: &SetId| sets::inline(socket, &self.id, id).inspect_err(|error| failure = Some(error.kind())).ok()?;
        let items = expression::decode(rule, self.id.family, &mut inline);
        if let Some(kind) = failure {
            _ = self.reading.failure.set((
                if kind == io::ErrorKind::NotFound { io::ErrorKind::Interrupted } else { kind },
                "a set cannot be read".into(),
            ));
        }
        let comment = rule.bytes(NFTA_RULE_USERDATA).and_then(comment);
        let is_of_xtables = self.is_of_xtables && !self.native_bases.iter().any(|base| base == chain);
        let familiar = is_of_xtables.then(|| as_iptables::print(chain, &items, comment.as_deref(), self.id.family));
        familiar.flatten().unwrap_or_else(|| as_nft::print(&items, comment.as_deref()))
    }
}

impl Source for KernelTable {
    fn chain(&self, name: &str) -> Option<ChainText> {
        let read = |socket: &mut Socket| {
            if !has_chain(socket, &self.id.chain(name))? {
                return Ok(None);
            }
            // A socket takes one request at a time, and a rule may need its sets read.
            let rules = dump_rules(socket, &self.id, Some(name), |rule| Some(rule.0.to_vec()))?;
            let rules = rules.iter().map(|bytes| Attributes(bytes));
            let rules = rules.map(|rule| (rule.be64(NFTA_RULE_HANDLE), self.text(socket, name, rule).into()));
            Ok(Some(ChainText { rules: rules.collect(), is_whole: true }))
        };
        self.reading.run(read).unwrap_or(Some(ChainText::default()))
    }

    fn set(&self, id: &SetId) -> Option<SetText> {
        let set = self.reading.run(|socket| sets::named(socket, &self.id, id))??;
        if set.has_timeouts && !set.is_dynamic {
            self.reading.timeouts_read_at.get_or_init(host::now);
        }
        Some(set)
    }

    fn each_rule(&self, is_wanted: &dyn Fn(&str) -> bool, visit: &mut dyn FnMut(&str, &str)) {
        // This takes long, so it leaves the shared socket to the other threads.
        let for_sets = &mut Socket::new();
        self.reading.run_on(&mut Socket::new(), |socket| {
            dump_rules::<()>(socket, &self.id, None, |rule| {
                let chain = rule.text(NFTA_RULE_CHAIN).filter(|chain| is_wanted(chain))?;
                visit(&chain, &self.text(for_sets, &chain, rule));
                None
            })
        });
    }
}
