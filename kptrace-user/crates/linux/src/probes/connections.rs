//! Makes room in the kernel's table of connections, which fills with those whose end was never seen.

use std::time::Duration;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use kptrace_ebpf::incident::{Connection, MAX_CONNECTIONS};
use model::time::Moment;

use super::maps::Maps;

/// A node that really has more open connections than fit must not lose them all again and again.
const BETWEEN_SWEEPS: Duration = Duration::from_mins(1);
/// So that a sweep delays no report.
const AT_A_TIME: usize = 1024;

pub struct Connections {
    connections: HashMap<MapData, u64, [u8; size_of::<Connection>()]>,
    aliases: HashMap<MapData, u64, [u64; 2]>,
    next_sweep: Moment,
    /// Of the sweep that is under way.
    left: usize,
}

impl Connections {
    pub fn new(maps: &mut Maps) -> Result<Self> {
        let (connections, aliases) = (maps.take("CONNECTIONS")?.try_into()?, maps.take("ALIASES")?.try_into()?);
        Ok(Self { connections, aliases, next_sweep: Moment::default(), left: 0 })
    }

    /// Empties a table that is full, a little at each call. An open connection is followed again from its next data.
    /// Returns how many were forgotten.
    pub fn sweep(&mut self, is_full: bool, now: Moment) -> u64 {
        if is_full && now >= self.next_sweep {
            (self.left, self.next_sweep) = (MAX_CONNECTIONS as usize, now + BETWEEN_SWEEPS);
        }
        let found: Vec<_> = self.connections.iter().take(self.left.min(AT_A_TIME)).flatten().collect();
        self.left = if found.is_empty() { 0 } else { self.left - found.len() };
        for (key, connection) in &found {
            // The kernel may have removed either since.
            let _ = self.aliases.remove(&bytemuck::pod_read_unaligned::<Connection>(connection).alias);
            let _ = self.connections.remove(key);
        }
        found.len() as u64
    }
}
