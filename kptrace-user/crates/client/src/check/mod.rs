//! `check --all-nodes`: nodes connect to each other's NodePorts, which is the way of a real client.

pub(crate) mod culprits;
mod difference;
pub mod endpoints;
pub(crate) mod grid;
pub mod json;
pub(crate) mod judge;
pub mod mtu;
mod plan;
pub mod plugin;
mod table;
#[cfg(test)]
mod tests;
pub mod text;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use model::{
    check::{Aspect, Offers, Probe},
    facts::cluster::Source,
    net::Address,
    report::{Record, Report, StatusEvent, StepPlace},
    text::list,
};
use remote::{Fleet, Member, Roster, Work};
use smol_str::SmolStr;
use tokio::time::timeout;
use wire::protocol::{Message, Order, Request};

use self::{
    difference::Difference,
    grid::{Cell, Grid},
    judge::Trial,
    plan::Node,
};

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
    /// How many connections that makes.
    connections: usize,
    probes: BTreeMap<usize, Vec<Probe>>,
    reports: HashMap<Key, Arc<Report>>,
    /// How many paths are kept: of the attempts that worked by port, and under `None` of the others.
    paths: HashMap<Option<u16>, usize>,
    aspects: HashMap<(usize, usize), Vec<Aspect>>,
    limits: Vec<String>,
}

pub async fn run(roster: Roster, request: Request, limit: Duration) -> Result<Grid> {
    let protocol = request.probe_protocol();
    let fleet = Fleet::start(roster, request, Work::Check).await?;
    let (offers, targets, connections, probes, reports, paths, aspects, limits) = Default::default();
    let mut round = Round { fleet, offers, targets, connections, probes, reports, paths, aspects, limits };
    round.until(Duration::MAX, |round| round.fleet.is_ready()).await;
    let mut nodes = round.nodes();
    let members = round.fleet.members.iter().zip(&nodes);
    let absent = members.filter(|(_, node)| !node.has_agent).map(|(member, _)| grid::Absent::of(member)).collect();
    plan::speak_for_the_absent(&mut nodes);

    round.connect(plan::targets(&nodes), limit).await;
    let cells = judge::cells(&nodes, round.trials());
    let differences = round.compare(difference::find(&cells, &nodes)).await;
    round.fleet.stop();
    let has_ended = |(member, node): (&Member, &Node)| member.has_ended || !node.has_agent;
    round.until(PATIENCE, |round| round.fleet.members.iter().zip(&nodes).all(has_ended)).await;
    let limits = round.limits().into_iter().chain(untried(&nodes, &cells)).collect();
    let names = nodes.into_iter().filter(|node| node.has_agent).map(|node| node.name).collect();
    Ok(Grid { differences, ..Grid::new(protocol, names, absent, cells, limits) })
}

/// Of the ports that were tried, the ready endpoints that no node has tried.
fn untried(nodes: &[Node], cells: &[Cell]) -> Option<String> {
    let mut ports = HashMap::<_, (usize, HashSet<Address>)>::new();
    for (offer, cell) in nodes.iter().flat_map(|node| &node.offers).zip(cells).filter(|(it, _)| it.verdict.is_none()) {
        let (ready, tried) = ports.entry(cell.port_id()).or_default();
        *ready = offer.ready_endpoints.max(*ready);
        tried.extend(cell.endpoints.iter().map(|it| it.destination));
    }
    let untried = ports.values().map(|(ready, tried)| ready.saturating_sub(tried.len())).sum();
    endpoints::untried(untried, ports.values().map(|(ready, _)| ready).sum())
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
        if !is_made_on_node || !is_target || self.reports.len() > 2 * self.connections + MAX_FAILED_PATHS {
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

    /// In the order of the members.
    fn nodes(&mut self) -> Vec<Node> {
        let knows_services =
            |offers: &Offers| offers.ports.iter().flat_map(|it| &it.service).any(|it| it.source == Source::Api);
        // Broken rules are a poor list of what a node should serve, so its twins speak for such a node.
        if self.offers.values().any(knows_services) {
            self.offers.values_mut().filter(|offers| !knows_services(offers)).for_each(|offers| offers.ports.clear());
        }
        let is_empty = self.offers.values().all(|offers| offers.ports.is_empty());
        let node = |(index, member): (usize, &Member)| {
            let offers = self.offers.get_mut(&index).map(|offers| std::mem::take(&mut offers.ports));
            let offers = offers.filter(|ports| member.is_ready() && (is_empty || !ports.is_empty()));
            let (name, addresses) = (member.node.clone(), member.addresses.clone());
            Node { name, addresses, has_agent: offers.is_some(), offers: offers.unwrap_or_default() }
        };
        self.fleet.members.iter().enumerate().map(node).collect()
    }

    async fn connect(&mut self, mut plan: HashMap<SmolStr, Vec<Address>>, limit: Duration) {
        let mut clients = Vec::new();
        for (index, member) in self.fleet.members.iter().enumerate() {
            let Some(targets) = plan.remove(&member.node) else { continue };
            self.targets.insert(member.node.clone(), targets.iter().copied().collect());
            self.connections += targets.len();
            member.order(Order::Connect { targets, timeout: limit });
            clients.push(index);
        }
        let has_answered =
            |round: &Self, index: usize| round.probes.contains_key(&index) || round.fleet.members[index].has_ended;
        self.until(limit.saturating_add(PATIENCE), |round| clients.iter().all(|index| has_answered(round, *index)))
            .await;
        self.until(PATIENCE, Self::has_every_report).await;
    }

    fn has_every_report(&self) -> bool {
        self.trials().all(|Trial { probe, report, .. }| {
            probe.is_undecided || report.is_some_and(|report| probe.agrees_with(report))
        })
    }

    fn trials(&self) -> impl Iterator<Item = Trial<'_>> {
        let probes = self.probes.iter().flat_map(|(index, probes)| probes.iter().map(|it| (self.name(*index), it)));
        probes.map(|(client, probe)| Trial {
            client,
            probe,
            report: self.reports.get(&(client.clone(), probe.source_port, probe.destination)),
        })
    }

    /// Asks each failing node and its twin about the place at which they part.
    async fn compare(&mut self, mut differences: Vec<Difference>) -> Vec<Difference> {
        let index_of = |node: &SmolStr| self.fleet.members.iter().position(|member| member.node == *node);
        let pairs: Vec<_> =
            differences.iter().map(|it| [index_of(&it.failing.node), index_of(&it.working.node)]).collect();
        let mut asked = Vec::new();
        for (number, (difference, pair)) in differences.iter().zip(&pairs).enumerate() {
            for (index, question) in pair.iter().filter_map(|index| index.zip(difference.question.clone())) {
                self.fleet.members[index].order(Order::Describe { number, question });
                asked.push((number, index));
            }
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
        let shared = nodes.into_iter().map(|(limit, nodes)| format!("{}: {limit}", list(nodes)));
        shared.chain(self.limits.iter().cloned()).collect()
    }
}
