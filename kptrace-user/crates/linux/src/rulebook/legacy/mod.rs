//! Reads iptables-legacy's tables from the kernel, which gives each whole and at one moment.

pub mod entries;
mod print;

use std::{collections::HashMap, fs, io, sync::Arc};

use model::{
    facts::rules::{Backend, TableId},
    net::Family,
    time::Moment,
};
use rules::Table;

use self::entries::Blob;
use super::pace::Pace;

/// The file, under `/proc`, that lists the tables that exist.
pub fn table_list(family: Family) -> &'static str {
    match family {
        Family::Ipv4 => "net/ip_tables_names",
        Family::Ipv6 => "net/ip6_tables_names",
    }
}

pub fn tables(family: Family) -> Vec<TableId> {
    let list = fs::read_to_string(format!("/proc/thread-self/{}", table_list(family))).unwrap_or_default();
    list.lines().map(|name| TableId::new(Backend::IptablesLegacy, family, name)).collect()
}

pub fn has_nat_table() -> bool {
    tables(Family::Ipv4).iter().any(|table| table.name == "nat")
}

#[derive(Default)]
pub struct Reader {
    tables: HashMap<TableId, Kept>,
    pace: Pace,
}

struct Kept {
    table: Arc<Table>,
    /// Of its rules, without their counters.
    hash: u64,
    read_at: Moment,
}

impl Reader {
    /// With when it was read. These tables have no generation to compare, so an older one is read again.
    pub fn table(&mut self, id: &TableId, not_before: Moment) -> io::Result<(Arc<Table>, Moment)> {
        if self.tables.get(id).is_none_or(|kept| kept.read_at < not_before) {
            let kept = self.pace.run(|| {
                let (read_at, blob) = (host::now(), Blob::read(id)?);
                let (entries, last) = (blob.entries()?, self.tables.get(id));
                let hash = entries.iter().fold(0u64, |hash, entry| hash.rotate_left(7) ^ entry.identity());
                let same = last.filter(|last| last.hash == hash).map(|last| last.table.clone());
                io::Result::Ok(Kept { table: same.unwrap_or_else(|| print::table(id, &entries).into()), hash, read_at })
            })?;
            self.tables.insert(id.clone(), kept);
        }
        Ok((self.tables[id].table.clone(), self.tables[id].read_at))
    }
}
