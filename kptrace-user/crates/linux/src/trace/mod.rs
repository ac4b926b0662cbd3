//! The kernel's nft trace, which names every rule that a packet matches.
//!
//! When asked to, kptrace adds one table whose only action is to set the trace bit on handshake
//! packets, and listens to the traces that follow.

mod breaker;
pub mod guards;
pub mod leftovers;
mod listener;
mod program;
mod table;
pub mod unhook;

use std::{io, ops::RangeInclusive, os::fd::OwnedFd};

use model::{event::RuleHit, time::Moment};

use self::{breaker::Breaker, table::Table};
use crate::probes::TunnelPorts;

pub use self::listener::Listener;

/// Every kptrace's table starts with this, and none of them is evidence.
pub const TABLE_PREFIX: &str = "kptrace-";

pub struct RuleTrace {
    table: Table,
    listener: Listener,
    ports: Vec<RangeInclusive<u16>>,
    breaker: Breaker,
}

/// What the trace has given since it was last read.
#[derive(Default)]
pub struct Traced {
    pub hits: Vec<RuleHit>,
    pub overflows: u64,
}

impl RuleTrace {
    pub fn start(tunnel_ports: TunnelPorts) -> io::Result<Self> {
        let (listener, table) = (Listener::open()?, Table::create(tunnel_ports)?);
        Ok(Self { listener, table, ports: Vec::new(), breaker: Breaker::default() })
    }

    /// What the operator must know while the table is there.
    pub fn caution(&self) -> String {
        format!(
            "do not save the ruleset with nft while rules are traced: with kptrace's table inet {} in it, the \
             file would not load, or would bring that table back",
            self.table.name()
        )
    }

    pub fn select(&mut self, ports: Vec<RangeInclusive<u16>>) {
        self.ports = ports;
        self.write();
    }

    pub fn read(&mut self, now: Moment) -> io::Result<Traced> {
        let traced = Traced { hits: self.listener.read()?, overflows: std::mem::take(&mut self.listener.overflows) };
        if !self.table.is_limited && self.breaker.count(traced.hits.len(), traced.overflows > 0, now) {
            self.write();
            if self.breaker.is_paused() {
                log::warn!("too many handshakes to trace their rules; working those out for {:?}", breaker::PAUSE);
            }
        }
        Ok(traced)
    }

    /// Traces nothing more. The table and its hooks go when the descriptor is closed.
    pub fn stop(mut self) -> OwnedFd {
        self.select(Vec::new());
        self.table.into_owner()
    }

    fn write(&mut self) {
        if let Err(error) = self.table.select(if self.breaker.is_paused() { &[] } else { &self.ports }) {
            log::warn!("cannot change which packets have their rules traced: {error}");
        }
    }
}
