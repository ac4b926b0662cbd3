//! Everything that kptrace puts into the kernel, as one source of inputs. Dropping it removes it all.

use std::{ops::RangeInclusive, os::fd::RawFd, time::Duration};

use anyhow::{Context, Result};
use host::evidence::Evidence;
use model::{
    event::RuleHit,
    input::Input,
    net::{Namespace, Protocol},
    report::{EvidenceChange, Loss},
    time::Moment,
};

use crate::{
    node::{container, namespaces, reachability::Unreachable},
    probes::{self, Destinations, Networks, Probes, TunnelPorts, kernel::Kernel},
    rulebook::nft,
    trace::{RuleTrace, guards::Hazards, leftovers, unhook::Unhooker},
};

/// Read no more packet events than this between ticks, so that a flood cannot delay every report.
const BATCH: usize = 4096;
/// A probe stamps a SYN a little before its packet event can be read.
const IN_FLIGHT: Duration = Duration::from_millis(500);
/// Short, so that the hooks are mostly left before a new NFQUEUE gets its first packet.
const GUARD_INTERVAL: Duration = Duration::from_millis(250);
const FLOWTABLE: &str = "an nftables flowtable is in use. The flows that it has offloaded pass no hook, so no rule applies to \
                         them, and those that it has offloaded to a network card are not seen at all";

pub struct Tracer {
    pub kernel: Kernel,
    pub namespace: Namespace,
    evidence: Evidence,
    probes: Probes,
    rules: Option<RuleTrace>,
    tunnel_ports: TunnelPorts,
    /// The ports of the selection, for the rule trace.
    ports: Vec<RangeInclusive<u16>>,
    /// Hits wait for the next cycle, by when the packet events of their packets have all been read.
    hits: Vec<RuleHit>,
    /// Packet events came in the last cycle, so their hits need one more.
    was_busy: bool,
    lost: Loss,
    skipped_runs: u64,
    /// When the ring buffer was last seen empty.
    caught_up: Moment,
    last_cycle: Moment,
    next_guard: Moment,
    unhooker: Unhooker,
}

impl Tracer {
    pub fn attach(
        protocols: &[Protocol],
        has_connections: bool,
        networks: &Networks,
        tunnel_ports: TunnelPorts,
        evidence: Evidence,
    ) -> Result<Self> {
        let kernel = Kernel::inspect()?;
        let namespace =
            namespaces::at(namespaces::OWN).context("cannot identify this network namespace; is /proc mounted?")?;
        container::warn_if_inside();
        for table in leftovers::find().unwrap_or_default() {
            log::warn!("{}. {}", table.problem(), table.remedy());
        }
        if nft::has_flowtable().unwrap_or(false) {
            log::warn!("{FLOWTABLE}");
        }
        let wants_hooks = !evidence.no_hooks && kernel.has_netfilter_programs;
        let objection = Hazards::read(&kernel).against_hooks().filter(|_| wants_hooks && !evidence.force_hooks);
        objection.inspect(|why| log::warn!("{why}"));
        let hooks = wants_hooks && objection.is_none();
        let probes = Probes::attach(
            &kernel,
            &probes::Options { namespace, protocols, has_connections, networks, tunnel_ports: &tunnel_ports, hooks },
        )?;
        let (now, (rules, ports, hits, was_busy, lost, unhooker)) = (host::now(), Default::default());
        let mut tracer = Self {
            kernel,
            namespace,
            evidence,
            probes,
            rules,
            tunnel_ports,
            ports,
            hits,
            was_busy,
            lost,
            skipped_runs: 0,
            caught_up: now,
            last_cycle: now,
            next_guard: now,
            unhooker,
        };
        if tracer.evidence.wants_rule_trace() && objection.is_none() {
            log::warn!("{}", tracer.start_rule_trace());
        }
        Ok(tracer)
    }

    pub fn has_hooks(&self) -> bool {
        self.probes.has_hooks()
    }

    pub fn has_rule_trace(&self) -> bool {
        self.rules.is_some()
    }

    pub fn select(&mut self, destinations: &Destinations) -> Result<()> {
        let by_address =
            destinations.addresses.union(&destinations.if_failing).map(|address| address.port..=address.port);
        self.ports = destinations.ports.iter().cloned().chain(by_address).collect();
        if let Some(rules) = &mut self.rules {
            rules.select(self.ports.clone());
        }
        self.probes.filter.select(destinations)
    }

    /// Looks for failing `connect()`s in these namespaces, and in no others.
    pub fn expect_no_route(&mut self, unreachable: &Unreachable) -> Result<()> {
        self.probes.connects.expect_failures(unreachable)
    }

    /// Adds the trace table or removes it, as the operator has asked. `None` if it is so already.
    pub fn trace_rules(&mut self, is_wanted: bool) -> Option<Input> {
        let reason = match (is_wanted, self.has_rule_trace()) {
            (true, false) => self.start_rule_trace(),
            (false, true) => {
                self.stop_rule_trace();
                "rules are no longer traced, and kptrace's nftables table is being removed".into()
            }
            _ => return None,
        };
        Some(self.changed(reason))
    }

    /// Says what the table means, or why there is none.
    fn start_rule_trace(&mut self) -> String {
        if !nft::is_loaded() {
            return "nftables is not loaded, so there are no rules to trace".into();
        }
        if let Some(why) = self.against_rule_trace(Hazards::read(&self.kernel)) {
            return why.into();
        }
        match RuleTrace::start(self.tunnel_ports.clone()) {
            Ok(mut rules) => {
                rules.select(self.ports.clone());
                self.rules.insert(rules).caution()
            }
            Err(error) => format!("cannot trace nftables rules ({error}); going on without"),
        }
    }

    fn stop_rule_trace(&mut self) {
        self.unhooker.remove(Vec::from_iter(self.rules.take().map(RuleTrace::stop)));
    }

    fn leave_netfilter(&mut self) {
        let table = self.rules.take().map(RuleTrace::stop);
        self.unhooker.remove(table.into_iter().chain(self.probes.leave_hooks()).collect());
    }

    fn against_hooks(&self, hazards: Hazards) -> Option<&'static str> {
        hazards.against_hooks().filter(|_| !self.evidence.force_hooks)
    }

    fn against_rule_trace(&self, hazards: Hazards) -> Option<&'static str> {
        self.against_hooks(hazards).or(hazards.against_rule_trace().filter(|_| !self.evidence.force_rule_trace))
    }

    fn changed(&self, reason: String) -> Input {
        Input::Evidence(EvidenceChange { hooks: self.has_hooks(), rule_trace: self.has_rule_trace(), reason })
    }

    /// When a cycle is next needed although nothing is seen.
    pub fn next_guard(&self) -> Option<Moment> {
        (self.has_hooks() || self.has_rule_trace()).then_some(self.next_guard)
    }

    /// Readable when a packet event waits. Rule hits wake nobody: those that matter come with packet events.
    pub fn descriptor(&self) -> RawFd {
        self.probes.descriptor()
    }

    /// Whether every packet event from before `moment` has been given.
    pub fn has_read_up_to(&self, moment: Moment) -> bool {
        self.caught_up >= moment
    }

    /// To be called while no attempt is open.
    pub fn rest(&mut self) -> Result<()> {
        self.probes.rest(self.caught_up - IN_FLIGHT)
    }

    /// Gives what has happened since the last cycle, and ends with a tick.
    pub fn cycle(&mut self, mut give: impl FnMut(Input)) -> Result<Pace> {
        let started = host::now();
        let traced = self.rules.as_mut().map(|rules| rules.read(started)).transpose();
        let traced = traced.context("cannot read the rule trace")?.unwrap_or_default();
        let (mut count, mut read_up_to) = (0, started);
        while let Some((time, input)) = self.probes.read()? {
            give(input);
            count += 1;
            if count == BATCH {
                read_up_to = time.min(started);
                self.probes.drain_ring()?;
                break;
            }
        }
        // A hit was read after it happened, so it is safe once the ring buffer has been read past then.
        let ready = self.hits.partition_point(|hit| hit.time <= read_up_to);
        self.hits.drain(..ready).for_each(|hit| give(Input::Hit(hit)));
        self.hits.extend(traced.hits);

        let total = self.probes.lost()?;
        let loss = Loss {
            events: total.events - self.lost.events,
            syns: total.syns - self.lost.syns,
            connections: total.connections - self.lost.connections,
            rule_traces: traced.overflows,
            ..Loss::default()
        };
        self.lost += loss;
        let forgotten = self.probes.connections.sweep(loss.connections > 0, started);
        let loss = Loss { connections: loss.connections + forgotten, ..loss };
        if loss != Loss::default() {
            give(Input::Lost { loss, from: self.last_cycle, to: host::now() });
        }
        let runs = self.probes.skipped_runs()? - self.skipped_runs;
        if runs > 0 {
            self.skipped_runs += runs;
            give(Input::Skipped { runs, from: self.last_cycle, to: host::now() });
        }
        self.last_cycle = started;
        // Rule hits are given a cycle late, so with them time is too.
        let before = std::mem::replace(&mut self.caught_up, read_up_to);
        give(Input::Tick(if self.has_rule_trace() { before.min(read_up_to) } else { read_up_to }));
        self.guard(started).into_iter().for_each(give);
        self.was_busy |= count > 0;
        Ok(match count {
            BATCH => Pace::Behind,
            0 if !std::mem::take(&mut self.was_busy) => Pace::Idle,
            _ => Pace::Busy,
        })
    }

    /// A hazard may appear while kptrace runs.
    fn guard(&mut self, now: Moment) -> Option<Input> {
        self.next_guard().filter(|due| now >= *due)?;
        self.next_guard = now + GUARD_INTERVAL;
        let hazards = Hazards::read(&self.kernel);
        if let Some(why) = self.against_hooks(hazards) {
            self.leave_netfilter();
            return Some(self.changed(why.into()));
        }
        let why = self.against_rule_trace(hazards).filter(|_| self.has_rule_trace())?;
        self.stop_rule_trace();
        Some(self.changed(why.into()))
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // Programs that a helper keeps on the hooks then return at once.
        let _ = self.probes.filter.select(&Destinations::default()).and_then(|()| self.probes.rest(Moment(u64::MAX)));
        self.leave_netfilter();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Idle,
    Busy,
    /// More is waiting already.
    Behind,
}
