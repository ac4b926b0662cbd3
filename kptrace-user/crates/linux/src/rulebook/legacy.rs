//! Reads iptables-legacy's rules through its own save program.

use std::{collections::HashMap, fs, io, sync::Arc};

use model::{
    facts::rules::{Backend, Chain, ChainId},
    net::Family,
    time::Moment,
};
use rules::save::Dump;

use super::{dumps, pace::Pace, tools};

/// The file, under `/proc`, that lists the tables that exist.
pub fn table_list(family: Family) -> &'static str {
    match family {
        Family::Ipv4 => "net/ip_tables_names",
        Family::Ipv6 => "net/ip6_tables_names",
    }
}

pub fn tables(family: Family) -> Vec<String> {
    let list = fs::read_to_string(format!("/proc/thread-self/{}", table_list(family))).unwrap_or_default();
    list.lines().map(String::from).collect()
}

#[derive(Default)]
pub struct Reader {
    dumps: HashMap<Family, Arc<Dump>>,
    /// When the oldest answer since the last forgetting was read.
    since: Option<Moment>,
    pace: Pace,
}

impl Reader {
    /// Returns when what is kept was read.
    pub fn forget_before(&mut self, moment: Moment) -> Option<Moment> {
        if self.dumps.is_empty() || self.since.is_some_and(|since| since < moment) {
            (self.dumps, self.since) = Default::default();
        }
        self.since
    }

    pub fn chain(&mut self, id: &ChainId) -> io::Result<Option<Chain>> {
        let Some(family) = id.table.family.ip_family() else { return Ok(None) };
        Ok(self.dump(family)?.and_then(|dump| dump.summary(&id.table.name, &id.name, family)))
    }

    /// `None` if there are no tables.
    pub fn dump(&mut self, family: Family) -> io::Result<Option<Arc<Dump>>> {
        if !self.dumps.contains_key(&family) && !tables(family).is_empty() {
            let dump = self.pace.run(|| {
                self.since.get_or_insert_with(host::now);
                // Naming a table with -t would create it.
                dumps::with_sets(tools::save(Backend::IptablesLegacy, family, &[])?, Backend::IptablesLegacy, family)
            })?;
            self.dumps.insert(family, dump.into());
        }
        Ok(self.dumps.get(&family).cloned())
    }
}
