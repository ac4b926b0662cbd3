//! Has the sources connect while the nodes trace, and gives each connection its own trace.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use model::{
    check::{Endpoint, Probe},
    net::{Address, Protocol},
    report::{Record, Report, Service, StatusEvent, StepPlace},
};
use remote::{Fleet, Roster, Work};
use smol_str::SmolStr;
use tokio::time::timeout;
use wire::protocol::{Message, Order, Request};

use super::source::Source;
use crate::check::{grid::Absent, mtu};

/// How long answers and reports may take, beyond the connections themselves.
const PATIENCE: Duration = Duration::from_secs(4);
/// Of the attempts that come before a node has said which source ports are its own.
const MAX_UNCLAIMED: usize = 8192;

/// A connection to make.
#[derive(Clone, Debug)]
pub struct Plan {
    /// In UDP it is a DNS query. All the plans of a round have the same.
    pub protocol: Protocol,
    pub source: Arc<Source>,
    pub destination: Address,
    pub service: Option<Service>,
    /// Set if it goes straight to one.
    pub endpoint: Option<Endpoint>,
}

/// A connection that was made.
pub struct Made {
    pub plan: Plan,
    /// `None` if its node did not say how it went.
    pub probe: Option<Probe>,
    pub report: Option<Arc<Report>>,
}

pub struct Outcome {
    pub made: Vec<Made>,
    pub nodes: Vec<SmolStr>,
    pub absent: Vec<Absent>,
    pub limits: Vec<String>,
}

/// A node, and the address of its pod.
type Origin = (SmolStr, Option<IpAddr>);

struct Round {
    fleet: Fleet,
    /// The sources that have not yet said which ports they use, and those that have not said how it went.
    unbound: HashSet<Origin>,
    unfinished: HashSet<Origin>,
    ports: HashSet<(SmolStr, u16)>,
    probes: HashMap<(Origin, Address), Probe>,
    /// By node and source port, and then by id.
    reports: HashMap<(SmolStr, u16), HashMap<SmolStr, Arc<Report>>>,
    limits: BTreeSet<String>,
}

impl Plan {
    fn origin(&self) -> Origin {
        (self.source.node.clone(), self.source.pod_address())
    }
}

pub async fn run(
    roster: Roster,
    request: Request,
    selection: HashMap<SmolStr, BTreeSet<Address>>,
    plans: Vec<Plan>,
    limit: Duration,
) -> Result<Outcome> {
    let selection = selection.into_iter().map(|(node, addresses)| (node, Vec::from_iter(addresses))).collect();
    let request = Request { protocols: plans.iter().take(1).map(|plan| plan.protocol).collect(), ..request };
    let tests_mtu = request.tests_mtu;
    let fleet = Fleet::start(roster, request, Work::Trace(selection)).await?;
    let (unbound, unfinished, ports, probes, reports, limits) = Default::default();
    let mut round = Round { fleet, unbound, unfinished, ports, probes, reports, limits };
    round.until(Duration::MAX, |round| round.fleet.is_ready()).await;
    let (ready, absent): (Vec<_>, Vec<_>) = round.fleet.members.iter().partition(|member| member.is_ready());
    let nodes: Vec<_> = ready.iter().map(|member| member.node.clone()).collect();
    let absent = absent.into_iter().map(Absent::of).collect();

    round.connect(&plans, limit);
    round.until(limit.saturating_add(PATIENCE), Round::has_every_probe).await;
    round.until(PATIENCE, |round| plans.iter().all(|plan| round.is_explained(plan))).await;
    round.fleet.stop();
    round.until(PATIENCE, |round| round.fleet.members.iter().all(|it| it.has_ended || !nodes.contains(&it.node))).await;
    round.fleet.merge.finish();
    round.collect();
    let is_untested =
        |plan: &&Plan| round.probe(plan).is_some_and(|probe| probe.failure.is_none() && probe.mtu.is_none());
    let direct = plans.iter().filter(|plan| tests_mtu && (plan.endpoint.is_some() || plan.service.is_none()));
    let untested = mtu::untested(direct.filter(is_untested).count());
    round.limits.extend(untested);
    let made = |plan: Plan| Made { probe: round.probe(&plan).cloned(), report: round.report(&plan).cloned(), plan };
    Ok(Outcome {
        made: plans.into_iter().map(made).collect(),
        nodes,
        absent,
        limits: round.limits.iter().cloned().collect(),
    })
}

impl Round {
    fn connect(&mut self, plans: &[Plan], timeout: Duration) {
        let mut targets = HashMap::<Origin, BTreeSet<Address>>::new();
        plans.iter().for_each(|plan| _ = targets.entry(plan.origin()).or_default().insert(plan.destination));
        for (origin, targets) in targets {
            if let Some(member) = self.fleet.members.iter().find(|it| it.node == origin.0 && it.is_ready()) {
                member.order(Order::ConnectFrom { pod: origin.1, targets: Vec::from_iter(targets), timeout });
                self.unbound.insert(origin.clone());
                self.unfinished.insert(origin);
            }
        }
    }

    async fn until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) {
        let waiting = async {
            while !is_done(self) && !self.fleet.has_ended() {
                self.fleet.step().await;
                self.collect();
            }
        };
        // What has not come by then is judged as missing.
        let _ = timeout(limit, waiting).await;
    }

    fn collect(&mut self) {
        for (index, answer) in self.fleet.answers.drain(..) {
            let (node, is_last) = (&self.fleet.members[index].node, matches!(answer, Message::Connected(_)));
            let (Message::Connecting(probes) | Message::Connected(probes)) = answer else { continue };
            for probe in probes {
                let origin = (node.clone(), probe.from_pod);
                self.ports.insert((node.clone(), probe.source_port));
                self.unbound.remove(&origin);
                if is_last {
                    self.unfinished.remove(&origin);
                    self.probes.insert((origin, probe.destination), probe);
                }
            }
        }
        for record in std::mem::take(&mut self.fleet.merge.records) {
            match record {
                Record::Attempt(report) | Record::Closed(report) => {
                    let key = (report.node.clone(), report.client.port);
                    let may_be_own = self.unbound.iter().any(|it| it.0 == key.0) && self.reports.len() < MAX_UNCLAIMED;
                    if may_be_own || self.ports.contains(&key) {
                        self.reports.entry(key).or_default().insert(report.id.clone(), report);
                    }
                }
                Record::Repeats(_) => {}
                Record::Status(status) => self.limits.extend(match status.event {
                    StatusEvent::Lost { .. } => Some(format!("{} lost events, so a trace may be missing", status.node)),
                    StatusEvent::NodeLost { reason, .. } if !self.ports.is_empty() => Some(reason),
                    StatusEvent::ApiLost { reason } => {
                        Some(format!("causes may be less exact, since an agent {reason}"))
                    }
                    _ => None,
                }),
            }
        }
    }

    fn has_every_probe(&self) -> bool {
        self.unfinished.iter().all(|(node, _)| self.fleet.members.iter().any(|it| it.node == *node && it.has_ended))
    }

    fn probe(&self, plan: &Plan) -> Option<&Probe> {
        self.probes.get(&(plan.origin(), plan.destination))
    }

    fn report(&self, plan: &Plan) -> Option<&Arc<Report>> {
        let probe = self.probe(plan)?;
        own_report(plan, probe, self.reports.get(&(plan.source.node.clone(), probe.source_port))?.values())
    }

    /// A connection that never left its pod has no trace.
    fn is_explained(&self, plan: &Plan) -> bool {
        self.probe(plan).is_none_or(|probe| match self.report(plan) {
            Some(report) => probe.agrees_with(report),
            None => probe.is_undecided || probe.accepted_at.is_some() && plan.source.pod_address().is_some(),
        })
    }
}

/// Among the attempts with its source port. No other socket of the source had that port when the probe began, though
/// one may have had it just before or after. A proxy that works on sockets changes the destination before the SYN exists.
pub fn own_report<'a>(
    plan: &Plan,
    probe: &Probe,
    reports: impl Iterator<Item = &'a Arc<Report>>,
) -> Option<&'a Arc<Report>> {
    let is_from_source = |report: &&Arc<Report>| match plan.source.pod_address() {
        Some(_) => plan.source.addresses.contains(&report.client.ip),
        None => report.path.first().is_none_or(|step| step.place != StepPlace::Received),
    };
    let delay = |report: &Report| Some(report.time.duration_since(probe.started_at?).unsigned_abs());
    let in_time = reports.filter(is_from_source).filter(|report| delay(report).is_some_and(|it| it < PATIENCE / 2));
    let possible = in_time
        .filter(|report| report.destination == plan.destination || plan.endpoint.is_none() && report.dnat.is_none());
    possible.min_by_key(|report| (report.destination != plan.destination, delay(report)))
}
