//! `check --all-nodes`: nodes connect to each other's NodePorts, which is the way of a real client.
//!
//! The nodes form a ring, and each is tried by the next two, so the work grows linearly with them
//! and one bad client does not condemn its neighbour.

mod agent;
mod aspects;
mod difference;
mod grid;
pub mod json;
mod judge;
pub mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use model::{
    check::{Aspect, Offers, Probe},
    net::Address,
    report::{Record, Report, StatusEvent, StepPlace},
    text,
};
use remote::{Fleet, Reach};
use smol_str::SmolStr;
use tokio::time::timeout;
use wire::protocol::{Message, Order, Request};

use self::{
    difference::Difference,
    grid::{Cell, Grid},
    judge::Trial,
};

pub use agent::{offers, probe};
pub use aspects::answer;

const CLIENTS: usize = 2;
/// How long answers and reports may take, beyond the connections themselves.
const PATIENCE: Duration = Duration::from_secs(6);
/// An attempt that worked keeps its path only as a twin for failures, for which a few are enough.
const MAX_PATHS_A_PORT: usize = 16;
const MAX_FAILED_PATHS: usize = 4096;

/// A connection, by its node, its source port and its destination.
type Key = (SmolStr, u16, Address);

struct Round {
    fleet: Fleet,
    offers: HashMap<usize, Offers>,
    /// What each node has been told to connect to.
    targets: HashMap<SmolStr, HashSet<Address>>,
    probes: HashMap<usize, Vec<Probe>>,
    reports: HashMap<Key, Arc<Report>>,
    /// How many paths are kept: of the attempts that worked by port, and under `None` of the others.
    paths: HashMap<Option<u16>, usize>,
    aspects: HashMap<(usize, usize), Vec<Aspect>>,
    limits: Vec<String>,
}

pub async fn run(reach: &Reach, request: Request, limit: Duration) -> Result<Grid> {
    let fleet = Fleet::start(reach, Request { is_check: true, ..request }, None).await?;
    let (offers, targets, probes, reports, paths, aspects, limits) = Default::default();
    let mut round = Round { fleet, offers, targets, probes, reports, paths, aspects, limits };
    round.until(Duration::MAX, |round| round.fleet.is_ready()).await;
    let is_ready = |index: &usize| round.fleet.members[*index].is_ready() && round.offers.contains_key(index);
    let ring: Vec<usize> = (0..round.fleet.members.len()).filter(is_ready).collect();
    let absent = round.fleet.members.iter().enumerate().filter(|(index, _)| !ring.contains(index));
    let absent = absent.map(|(_, member)| grid::Absent::of(member)).collect();

    round.connect(&ring, limit).await;
    let cells = round.cells(&ring);
    let differences = round.compare(&cells).await;
    round.fleet.stop();
    round.until(PATIENCE, |round| ring.iter().all(|index| round.fleet.members[*index].has_ended)).await;
    let limits = round.limits();
    Ok(Grid::new(ring.iter().map(|index| round.name(*index).clone()).collect(), absent, cells, differences, limits))
}

/// The places in a ring of `size` from which the one at `place` is tried.
fn clients_of(place: usize, size: usize) -> impl Iterator<Item = usize> {
    (1..size.min(CLIENTS + 1)).map(move |step| (place + step) % size)
}

impl Round {
    fn name(&self, index: usize) -> &SmolStr {
        &self.fleet.members[index].node
    }

    async fn until(&mut self, limit: Duration, is_done: impl Fn(&Self) -> bool) {
        let waiting = async {
            self.collect();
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
            match answer {
                Message::Offers(offers) => _ = self.offers.insert(index, offers),
                Message::Connected(probes) => _ = self.probes.insert(index, probes),
                Message::Described { number, aspects } if number < difference::MAX_DIFFERENCES => {
                    self.aspects.insert((number, index), aspects);
                }
                _ => {}
            }
        }
        for record in std::mem::take(&mut self.fleet.merge.records) {
            match record {
                Record::Attempt(report) => self.keep(report),
                Record::Status(status) if self.limits.len() < self.fleet.members.len() => match status.event {
                    StatusEvent::Lost { lost } => self.limits.push(format!("{} lost {lost}", status.node)),
                    StatusEvent::NodeLost { reason, .. } if self.targets.contains_key(&status.node) => {
                        self.limits.push(reason)
                    }
                    _ => {}
                },
                _ => {}
            }
        }
    }

    /// Real clients' attempts are traced too, and are left out.
    fn keep(&mut self, mut report: Arc<Report>) {
        let is_made_on_node = report.path.first().is_some_and(|step| step.place != StepPlace::Received);
        let is_target = self.targets.get(&report.node).is_some_and(|targets| targets.contains(&report.destination));
        let room = || 2 * self.targets.values().map(HashSet::len).sum::<usize>() + MAX_FAILED_PATHS;
        if !is_made_on_node || !is_target || self.reports.len() > room() {
            return;
        }
        let kind = report.cause.is_none().then_some(report.destination.port);
        let kept = self.paths.entry(kind).or_default();
        *kept += 1;
        if *kept > if kind.is_some() { MAX_PATHS_A_PORT } else { MAX_FAILED_PATHS } {
            report = Arc::new(Report { path: Vec::new(), ..Report::clone(&report) });
        }
        self.reports.insert((report.node.clone(), report.client.port, report.destination), report);
    }

    async fn connect(&mut self, ring: &[usize], limit: Duration) {
        for (place, index) in ring.iter().enumerate() {
            let destinations = self.offers[index].ports.iter().flat_map(|offer| &offer.destinations);
            for client in clients_of(place, ring.len()) {
                self.targets.entry(self.name(ring[client]).clone()).or_default().extend(destinations.clone());
            }
        }
        let clients: Vec<_> = ring.iter().filter(|index| self.targets.contains_key(self.name(**index))).collect();
        for member in clients.iter().map(|index| &self.fleet.members[**index]) {
            member.order(Order::Connect {
                targets: self.targets[&member.node].iter().copied().collect(),
                timeout: limit,
            });
        }
        let has_answered =
            |round: &Self, index: usize| round.probes.contains_key(&index) || round.fleet.members[index].has_ended;
        self.until(limit.saturating_add(PATIENCE), |round| clients.iter().all(|index| has_answered(round, **index)))
            .await;
        self.until(PATIENCE, Self::has_every_report).await;
    }

    fn has_every_report(&self) -> bool {
        let is_told = |index: usize, probe: &Probe| {
            probe.is_undecided || self.trial(index, probe).report.is_some_and(|report| probe.agrees_with(report))
        };
        self.probes.iter().all(|(index, probes)| probes.iter().all(|probe| is_told(*index, probe)))
    }

    fn trial<'a>(&'a self, client: usize, probe: &'a Probe) -> Trial<'a> {
        let client = self.name(client);
        let report = self.reports.get(&(client.clone(), probe.source_port, probe.destination));
        Trial { client, probe, report }
    }

    fn cells(&self, ring: &[usize]) -> Vec<Cell> {
        let mut trials = HashMap::<_, Vec<Trial>>::new();
        for client in ring {
            for probe in self.probes.get(client).into_iter().flatten() {
                trials.entry(probe.destination).or_default().push(self.trial(*client, probe));
            }
        }
        let offers =
            ring.iter().flat_map(|index| self.offers[index].ports.iter().map(|offer| (self.name(*index), offer)));
        let of =
            |destinations: &[Address]| destinations.iter().filter_map(|it| trials.get(it)).flatten().copied().collect();
        offers.map(|(node, offer)| judge::cell(node, offer, of(&offer.destinations))).collect()
    }

    /// Asks each failing node and its twin about the place at which they part.
    async fn compare(&mut self, cells: &[Cell]) -> Vec<Difference> {
        let mut differences = difference::find(cells);
        let index_of = |node: &SmolStr| self.fleet.members.iter().position(|member| member.node == *node);
        let pairs: Vec<_> =
            differences.iter().map(|it| [index_of(&it.failing.node), index_of(&it.working.node)]).collect();
        let asked: Vec<_> = pairs
            .iter()
            .enumerate()
            .flat_map(|(number, pair)| pair.iter().flatten().map(move |it| (number, *it)))
            .collect();
        for &(number, index) in &asked {
            self.fleet.members[index].order(Order::Describe { number, question: differences[number].question.clone() });
        }
        self.until(PATIENCE, |round| asked.iter().all(|key| round.aspects.contains_key(key))).await;
        for (number, (difference, pair)) in differences.iter_mut().zip(pairs).enumerate() {
            if let [Some(failing), Some(working)] = pair.map(|index| self.aspects.get(&(number, index?))) {
                difference.compare(failing, working);
            }
        }
        differences
    }

    /// A limit that many nodes have is said once.
    fn limits(&self) -> Vec<String> {
        let mut nodes = BTreeMap::<&String, Vec<&SmolStr>>::new();
        for (index, member) in self.fleet.members.iter().enumerate() {
            for limit in self.offers.get(&index).into_iter().flat_map(|offers| &offers.limits) {
                nodes.entry(limit).or_default().push(&member.node);
            }
        }
        let shared = nodes.into_iter().map(|(limit, nodes)| format!("{}: {limit}", text::list(nodes)));
        shared.chain(self.limits.iter().cloned()).collect()
    }
}
