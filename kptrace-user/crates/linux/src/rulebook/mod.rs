//! Reads the node's firewall and NAT rules from the kernel, in every backend. Nothing here changes a rule,
//! creates a table or loads a module.

mod counters;
mod ipset;
mod kube_proxy;
pub mod legacy;
pub mod nft;
pub mod pace;
mod preload;
mod printer;
pub mod published;
mod questions;
pub mod tools;
mod xtables;

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use model::{net::Family, time::Moment};
use rules::{Ruleset, ipset::Sets};

pub use self::{
    counters::Counters,
    kube_proxy::{PortName, ServicePorts},
};
use crate::netlink::Socket;

/// A change of the rules is dated to within this.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A reading starts again if the rules change under it.
const MAX_READINGS: usize = 8;

/// A legacy table is read whole. Nearly all of kube-proxy's rules are in nat, and most drops can be explained
/// without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tables {
    All,
    WithoutLegacyNat,
    WithoutLegacy,
}

/// The rules, read as they are asked for and kept until they change.
pub struct Rulebook {
    socket: Socket,
    nft: Arc<nft::Cache>,
    legacy: legacy::Reader,
    rulesets: HashMap<(Family, Tables), Kept>,
    evaluations: questions::Evaluations,
    proxies: kube_proxy::Proxies,
    printer: printer::Printer,
    /// What has no generation to compare is read again if it is older than this.
    not_before: Moment,
    /// When the oldest part of the present answer was read.
    answer_time: Moment,
}

struct Kept {
    rules: Arc<Ruleset>,
    /// Its ipsets are no older.
    made_at: Moment,
}

impl Default for Rulebook {
    fn default() -> Self {
        Self::sharing(Arc::default())
    }
}

impl Rulebook {
    pub fn sharing(nft: Arc<nft::Cache>) -> Self {
        let (legacy, rulesets, evaluations, proxies, printer, not_before, answer_time) = Default::default();
        Self { socket: Socket::new(), nft, legacy, rulesets, evaluations, proxies, printer, not_before, answer_time }
    }

    /// Fails if this process may not read rules.
    pub fn check_access(&mut self) -> io::Result<()> {
        nft::generation(&mut self.socket)?;
        // Only root may list the legacy tables, and no list at all means that there are none.
        match std::fs::File::open(format!("/proc/{}", legacy::table_list(Family::Ipv4))) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(()),
        }
    }

    /// Looks whether the rules have changed, and returns when to look again.
    pub fn date_changes(&mut self) -> Moment {
        _ = self.nft.current(&mut self.socket).inspect_err(|error| log::debug!("cannot follow the rules: {error}"));
        host::now() + POLL_INTERVAL
    }

    pub fn start_answer(&mut self, not_before: Moment) {
        (self.not_before, self.answer_time) = (not_before, host::now());
    }

    /// The time as of which all that was read since [`Self::start_answer`] is true.
    pub fn answer_time(&self) -> Moment {
        self.answer_time
    }

    /// What `work` makes of the rules of one generation.
    pub fn read<T>(
        &mut self,
        family: Family,
        tables: Tables,
        mut work: impl FnMut(&Arc<Ruleset>) -> T,
    ) -> io::Result<T> {
        self.read_dated(family, tables, |rules, _| work(rules))
    }

    fn read_dated<T>(
        &mut self,
        family: Family,
        tables: Tables,
        mut work: impl FnMut(&Arc<Ruleset>, &nft::Snapshot) -> T,
    ) -> io::Result<T> {
        let mut once = || {
            let snapshot = self.nft.current(&mut self.socket)?;
            let result = work(&self.ruleset(&snapshot, family, tables)?, &snapshot);
            snapshot.check().map(|()| result)
        };
        let is_settled =
            |result: &io::Result<T>| !result.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::Interrupted);
        (1..MAX_READINGS).map(|_| once()).find(is_settled).unwrap_or_else(once)
    }

    fn ruleset(&mut self, snapshot: &nft::Snapshot, family: Family, wanted: Tables) -> io::Result<Arc<Ruleset>> {
        let mut tables = snapshot.tables(family);
        for id in if wanted == Tables::WithoutLegacy { Vec::new() } else { legacy::tables(family) } {
            if wanted == Tables::All || id.name != "nat" {
                let (table, read_at) = self.legacy.table(&id, self.not_before)?;
                self.answer_time = self.answer_time.min(read_at);
                tables.push(table);
            }
        }
        // An ipset changes without a new generation of the rules.
        let is_current = |kept: &&Kept| {
            is_same(&kept.rules.tables, &tables)
                && (!kept.rules.ipsets.has_fetched_any() || kept.made_at >= self.not_before)
        };
        if let Some(kept) = self.rulesets.get(&(family, wanted)).filter(is_current) {
            if kept.rules.ipsets.has_fetched_any() {
                self.answer_time = self.answer_time.min(kept.made_at);
            }
            return Ok(kept.rules.clone());
        }
        let rules = Arc::new(Ruleset { tables, ipsets: Sets::fetched_by(Box::new(ipset::save)), ..Ruleset::default() });
        self.rulesets.insert((family, wanted), Kept { rules: rules.clone(), made_at: host::now() });
        Ok(rules)
    }
}

fn is_same(one: &[Arc<rules::Table>], other: &[Arc<rules::Table>]) -> bool {
    one.iter().map(Arc::as_ptr).eq(other.iter().map(Arc::as_ptr))
}
