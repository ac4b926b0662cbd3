//! Everything that kptrace puts into the kernel, as one source of inputs. Dropping it removes it all.

use std::{ops::RangeInclusive, os::fd::RawFd, time::Duration};

use anyhow::{Context, Result};

use crate::{
    engine::Input,
    net::Namespace,
    netlink::Socket,
    node::{container, links, namespaces},
    observation::RuleHit,
    probes::{self, Destinations, Networks, Probes, TunnelPorts, kernel::Kernel},
    report::Loss,
    rules::nft,
    time::Moment,
    trace::{
        self,
        breaker::{self, Breaker},
        guards::Hazards,
    },
};

/// Read no more sightings than this between ticks, so that a flood cannot delay every report.
const BATCH: usize = 4096;
/// A probe stamps a SYN a little before its sighting can be read.
const IN_FLIGHT: Duration = Duration::from_millis(500);
const GUARD_INTERVAL: Duration = Duration::from_secs(1);

/// How much may be added to the node to see more.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Evidence")]
pub struct Evidence {
    /// Add no nftables table; rules are then worked out, not traced
    #[arg(long)]
    pub read_only: bool,
    /// Add nothing to netfilter, not even programs. Costs the least; a report's path then has no hooks
    #[arg(long, conflicts_with_all = ["force_hooks", "force_rule_trace"])]
    pub no_hooks: bool,
    /// Attach to netfilter's hooks although a program reads an NFQUEUE, whose waiting packets are then dropped at exit
    #[arg(long)]
    pub force_hooks: bool,
    /// Trace rules although the kernel could warn, or log each traced packet
    #[arg(long, conflicts_with = "read_only")]
    pub force_rule_trace: bool,
}

pub struct Tracer {
    pub kernel: Kernel,
    pub namespace: Namespace,
    probes: Probes,
    rules: Option<RuleTrace>,
    is_trace_forced: bool,
    /// Hits wait for the next cycle, by when the sightings of their packets have all been read.
    hits: Vec<RuleHit>,
    /// Sightings came in the last cycle, so their hits need one more.
    was_busy: bool,
    lost: Loss,
    /// When the ring buffer was last seen empty.
    caught_up: Moment,
    last_cycle: Moment,
    next_guard: Moment,
}

struct RuleTrace {
    table: trace::Table,
    listener: trace::Listener,
    is_suspended: bool,
    ports: Vec<RangeInclusive<u16>>,
    breaker: Breaker,
}

impl Tracer {
    pub fn attach(networks: &Networks, evidence: &Evidence) -> Result<Self> {
        let kernel = Kernel::inspect()?;
        let namespace =
            namespaces::at(namespaces::OWN).context("cannot identify this network namespace; is /proc mounted?")?;
        let tunnel_ports = links::tunnel_ports(&links::read(&mut Socket::new()).context("cannot list the devices")?);
        container::warn_if_inside();
        let hazards = Hazards::read(&kernel);
        let is_safe = |objection: Option<&str>, is_forced: bool| {
            objection.filter(|_| !is_forced).inspect(|why| log::warn!("{why}")).is_none()
        };
        let may_hook = !evidence.no_hooks && is_safe(hazards.against_hooks(), evidence.force_hooks);
        let may_trace = may_hook
            && !evidence.read_only
            && nft::is_loaded()
            && is_safe(hazards.against_rule_trace(), evidence.force_rule_trace);
        let options = probes::Options {
            namespace,
            networks,
            tunnel_ports: &tunnel_ports,
            hooks: may_hook && kernel.has_netfilter_programs,
        };
        let probes = Probes::attach(&kernel, &options)?;
        let rules = may_trace.then(|| RuleTrace::start(tunnel_ports)).and_then(|started| {
            started.inspect_err(|error| log::warn!("cannot trace nftables rules ({error}); going on without")).ok()
        });
        let now = Moment::now();
        let (hits, lost, is_trace_forced) = (Vec::new(), Loss::default(), evidence.force_rule_trace);
        Ok(Self {
            kernel,
            namespace,
            probes,
            rules,
            is_trace_forced,
            hits,
            was_busy: false,
            lost,
            caught_up: now,
            last_cycle: now,
            next_guard: now,
        })
    }

    pub fn has_hooks(&self) -> bool {
        self.probes.has_hooks()
    }

    pub fn has_rule_trace(&self) -> bool {
        self.rules.is_some()
    }

    pub fn select(&mut self, destinations: &Destinations) -> Result<()> {
        if let Some(rules) = self.rules.as_mut().filter(|rules| !rules.is_suspended) {
            let by_address = destinations.addresses.iter().map(|address| address.port..=address.port);
            rules.ports = destinations.ports.iter().cloned().chain(by_address).collect();
            rules.write();
        }
        self.probes.filter.select(destinations)
    }

    /// Readable when a sighting waits. Rule hits wake nobody: those that matter come with sightings.
    pub fn descriptor(&self) -> RawFd {
        self.probes.descriptor()
    }

    /// To be called while no attempt is open.
    pub fn rest(&mut self) -> Result<()> {
        self.probes.rest(self.caught_up - IN_FLIGHT)
    }

    /// Gives what has happened since the last cycle, and ends with a tick.
    pub fn cycle(&mut self, mut give: impl FnMut(Input)) -> Result<Pace> {
        let started = Moment::now();
        let hits =
            self.rules.as_mut().map(|rules| rules.read(started)).transpose().context("cannot read the rule trace")?;
        let (mut count, mut read_up_to) = (0, started);
        while let Some(sighting) = self.probes.read() {
            let time = sighting.time;
            give(Input::Sighting(sighting));
            count += 1;
            if count == BATCH {
                read_up_to = time.min(started);
                break;
            }
        }
        // A hit was read after it happened, so it is safe once the ring buffer has been read past then.
        let ready = self.hits.partition_point(|hit| hit.time <= read_up_to);
        self.hits.drain(..ready).for_each(|hit| give(Input::Hit(hit)));
        self.hits.extend(hits.into_iter().flatten());

        let total = self.probes.lost()?;
        let loss = Loss {
            events: total.events - self.lost.events,
            syns: total.syns - self.lost.syns,
            rule_traces: self.rules.as_ref().map_or(0, |rules| rules.listener.overflows) - self.lost.rule_traces,
            records: 0,
        };
        if loss != Loss::default() {
            self.lost += loss;
            give(Input::Lost { loss, from: self.last_cycle, to: Moment::now() });
        }
        self.last_cycle = started;
        give(Input::Tick(std::mem::replace(&mut self.caught_up, read_up_to).min(read_up_to)));
        self.guard(started);
        self.was_busy |= count > 0;
        Ok(match count {
            BATCH => Pace::Behind,
            0 if !std::mem::take(&mut self.was_busy) => Pace::Idle,
            _ => Pace::Busy,
        })
    }

    /// A hazard may appear while kptrace runs. The hooks stay, since removing them is a hazard too.
    fn guard(&mut self, now: Moment) {
        let Some(rules) =
            self.rules.as_mut().filter(|rules| !rules.is_suspended && !self.is_trace_forced && now >= self.next_guard)
        else {
            return;
        };
        self.next_guard = now + GUARD_INTERVAL;
        if let Some(why) = Hazards::read(&self.kernel).against_rule_trace() {
            log::warn!("{why}");
            rules.is_suspended = rules.table.select(&[]).is_ok();
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Idle,
    Busy,
    /// More is waiting already.
    Behind,
}

impl RuleTrace {
    fn start(tunnel_ports: TunnelPorts) -> std::io::Result<Self> {
        let (listener, table) = (trace::Listener::open()?, trace::Table::create(tunnel_ports)?);
        Ok(Self { listener, table, is_suspended: false, ports: Vec::new(), breaker: Breaker::default() })
    }

    fn read(&mut self, now: Moment) -> std::io::Result<Vec<RuleHit>> {
        let overflows = self.listener.overflows;
        let hits = self.listener.read()?;
        let is_watched = !self.table.is_limited && !self.is_suspended;
        if is_watched && self.breaker.count(hits.len(), self.listener.overflows > overflows, now) {
            self.write();
            if self.breaker.is_paused() {
                log::warn!("too many handshakes to trace their rules; working those out for {:?}", breaker::PAUSE);
            }
        }
        Ok(hits)
    }

    fn write(&mut self) {
        if let Err(error) = self.table.select(if self.breaker.is_paused() { &[] } else { &self.ports }) {
            log::warn!("cannot change which packets have their rules traced: {error}");
        }
    }
}
