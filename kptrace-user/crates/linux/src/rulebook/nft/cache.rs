//! Keeps the current generation's tables for every thread, and knows since when they have been so.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError},
};

use model::{facts::rules::TableId, time::Moment};

use super::{ListedTable, Snapshot, generation, tables};
use crate::netlink::Socket;

#[derive(Default)]
pub struct Cache(Mutex<Option<Seen>>);

struct Seen {
    /// Each with when it was first seen.
    tables: Vec<(ListedTable, Moment)>,
    snapshot: Arc<Snapshot>,
}

impl Cache {
    /// It is cheap while nothing changes. The more often it is called, the better a change is dated.
    pub fn current(&self, socket: &mut Socket) -> io::Result<Arc<Snapshot>> {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let generation = generation(socket)?;
        let last = seen.as_ref().map(|seen| &seen.snapshot).filter(|last| last.generation == generation);
        if let Some(last) = last.filter(|last| last.is_usable()) {
            return Ok(last.clone());
        }
        let (listed, now) = (tables(socket)?, host::now());
        let snapshot = Arc::new(Snapshot::new(generation, last.map_or(now, |last| last.since), listed.clone()));
        let first_seen =
            |table: &ListedTable| seen.as_ref()?.tables.iter().find(|(known, _)| known == table).map(|it| it.1);
        let tables = listed.into_iter().map(|table| (first_seen(&table).unwrap_or(now), table));
        *seen =
            Some(Seen { tables: tables.map(|(since, table)| (table, since)).collect(), snapshot: snapshot.clone() });
        Ok(snapshot)
    }

    /// Since when the table has not been deleted and made again, so that each handle has meant one rule.
    pub fn table_since(&self, id: &TableId) -> Option<Moment> {
        let seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        seen.as_ref()?
            .tables
            .iter()
            .find(|(table, _)| (table.family, &table.name) == (id.family, &id.name))
            .map(|it| it.1)
    }
}
