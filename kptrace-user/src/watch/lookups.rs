//! Answers the engine's questions about the node on threads of their own, so that tracing never
//! waits for netlink, `/proc` or another program.

use std::{
    fs, io,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use tokio::sync::oneshot;

use super::{Events, backlog::Backlog};
use crate::{
    facts::{Answer, Fact, Need, Query, ipvs::Balancing, node::NeighbourState},
    net::Family,
    netlink::Socket,
    node::{self, classifiers, kube_proxy, links, namespaces, processes, routes, sockets, symbols},
    probes,
    rules::{Counters, Printer, Rulebook, legacy, pace, tools},
    time::Moment,
    watch::Event,
};

/// A question that is not asked in time only makes a report less specific.
const QUEUE: usize = 8192;

pub struct Lookups {
    quick: mpsc::SyncSender<Need>,
    slow: mpsc::SyncSender<Need>,
    rules: mpsc::SyncSender<Need>,
    printing: mpsc::SyncSender<Need>,
    verdicts: mpsc::SyncSender<Need>,
    translations: mpsc::SyncSender<Need>,
    counters: mpsc::SyncSender<Need>,
}

impl Lookups {
    /// `has_counted` is dropped once the rules' counters have been read for the first time.
    pub fn start(events: &Events, has_counted: oneshot::Sender<()>) -> io::Result<Self> {
        let spawn = |name: &str, has_counted| {
            let (sender, needs) = mpsc::sync_channel(QUEUE);
            let events = events.clone();
            thread::Builder::new().name(name.into()).spawn(move || serve(&needs, &events, has_counted)).map(|_| sender)
        };
        let worker = |name| spawn(name, None);
        let rules = worker("rules")?;
        // Evaluations run the node's tools, which take seconds for a large nat table and may hang. With
        // legacy tables every question about rules does, so one thread keeps the one dump.
        let has_legacy_tables = legacy::tables(Family::Ipv4).iter().any(|name| name == "nat");
        let evaluator = |name| if has_legacy_tables { Ok(rules.clone()) } else { worker(name) };
        Ok(Self {
            quick: worker("node")?,
            slow: worker("processes")?,
            printing: worker("rule-text")?,
            verdicts: evaluator("verdicts")?,
            translations: evaluator("translations")?,
            counters: spawn("counters", Some(has_counted))?,
            rules,
        })
    }

    pub fn ask(&self, need: Need) {
        let worker = match &need.query {
            Query::Owner(_) | Query::Function(_) | Query::KubeProxy(_) | Query::Established(_) => &self.slow,
            Query::RuleText(_) | Query::Iptables(_) | Query::ProxyTargets(_) => &self.printing,
            query if query.is_about_translation() => &self.translations,
            Query::Counter(_) => &self.counters,
            Query::Evaluation(_) => &self.verdicts,
            _ if need.query.is_about_rules() => &self.rules,
            _ => &self.quick,
        };
        let _ = worker.try_send(need);
    }
}

/// The one thread that is given `has_counted` also keeps reading the counters.
fn serve(needs: &Receiver<Need>, events: &Events, mut has_counted: Option<oneshot::Sender<()>>) {
    let (mut backlog, mut reader, is_counting) = (Backlog::default(), Reader::new(), has_counted.is_some());
    loop {
        let next_sweep = if is_counting { reader.counters.sweep() } else { Moment::now() + Duration::from_hours(1) };
        has_counted.take();
        needs.try_iter().for_each(|need| backlog.add(need));
        let now = Moment::now();
        let wait = match backlog.next() {
            Some((query, due)) if due <= now => {
                let not_before = backlog.take(&query, now);
                let (fact, cost) = pace::measure(|| reader.read(not_before, query));
                backlog.rest(&fact, cost);
                if events.blocking_send(Event::Fact(fact)).is_err() {
                    return;
                }
                continue;
            }
            Some((_, due)) => due.min(next_sweep).since(now),
            None => next_sweep.since(now),
        };
        match needs.recv_timeout(wait) {
            Ok(need) => backlog.add(need),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

pub struct Reader {
    socket: Socket,
    rules: Rulebook,
    printer: Printer,
    counters: Counters,
}

impl Reader {
    pub fn new() -> Self {
        Self { socket: Socket::new(), rules: Rulebook::new(), printer: Printer::default(), counters: Counters::new() }
    }

    pub fn read(&mut self, not_before: Moment, query: Query) -> Fact {
        let read_at = if query.is_about_rules() { self.rules.refresh(not_before) } else { Moment::now() };
        let tell = |error: &io::Error| match error.kind() {
            io::ErrorKind::TimedOut => log::warn!("{error}, so reports may lack their rule"),
            _ => log::info!("cannot look up {query:?}: {error}"),
        };
        let answer = self.answer(&query).inspect_err(tell).ok();
        Fact { query, read_at, answer }
    }

    fn answer(&mut self, query: &Query) -> io::Result<Answer> {
        let (socket, rules) = (&mut self.socket, &mut self.rules);
        Ok(match query {
            Query::Links(()) => Answer::Links(links::read(socket)?.into()),
            Query::Wiring(namespace) => Answer::Wiring(namespaces::wiring(socket, *namespace)?.into()),
            Query::Listeners(namespace) => {
                Answer::Listeners(namespaces::read_in(*namespace, sockets::listeners)?.into())
            }
            Query::Established(port) => Answer::Established(sockets::established(socket, *port)?.into()),
            Query::IsUdpOnly(port) => Answer::IsUdpOnly(is_udp_only(socket, *port)?.into()),
            Query::Owner(id) => Answer::Owner(processes::owner(*id).ok_or(io::ErrorKind::NotFound)?.into()),
            Query::Sysctl(path) => Answer::Sysctl(node::sysctl(path)?.into()),
            Query::Routing(ip) => Answer::Routing(routes::covering(socket, *ip)?.into()),
            Query::Neighbour((device, ip)) => {
                let entry = routes::neighbours(socket, Family::of(*ip))?
                    .into_iter()
                    .find(|it| (it.device, it.ip) == (*device, *ip));
                Answer::Neighbour(entry.map(|entry| entry.state).into())
            }
            Query::UnresolvedNeighbours(family) => {
                let mut entries = routes::neighbours(socket, *family)?;
                entries.retain(|entry| entry.state != NeighbourState::Known);
                Answer::UnresolvedNeighbours(entries.into())
            }
            Query::Classifiers(device) => Answer::Classifiers(classifiers::read(socket, *device)?.into()),
            Query::Function(location) => {
                let address = probes::address_of(*location).ok_or(io::ErrorKind::NotFound)?;
                Answer::Function(symbols::function_at(address)?.into())
            }
            Query::Balancing(address) => {
                Answer::Balancing(Balancing::of(*address, &node::ipvs::read()?, &links::read(socket)?).into())
            }
            Query::KubeProxy(()) => Answer::KubeProxy(kube_proxy::health(socket).into()),
            Query::Chain(id) => Answer::Chain(rules.chain(id)?.as_deref().cloned().into()),
            Query::Rule(id) => Answer::Rule(rules.rule(id)?.into()),
            Query::RuleText(id) => Answer::RuleText(rules.rule_text(id, &mut self.printer)?.into()),
            Query::Proxy(address) => Answer::Proxy(rules.proxy(*address)?.into()),
            Query::ProxyTargets(address) => Answer::ProxyTargets(rules.is_proxy_target(*address)?.into()),
            Query::InputRules((family, port)) => Answer::InputRules(rules.input_rules(*family, *port)?.into()),
            Query::Backends(family) => Answer::Backends(rules.backends(*family)?.into()),
            Query::Evaluation(passage) => Answer::Evaluation(rules.evaluate(passage)?.into()),
            Query::Hazards((family, hook)) => Answer::Hazards(rules.hazards(*family, *hook)?.into()),
            Query::Counter(place) => Answer::Counter(self.counters.of(place)?.into()),
            Query::Iptables((backend, family)) => Answer::Iptables(tools::iptables(*backend, *family).into()),
            Query::Services(_) | Query::PortUses(_) | Query::SelectedPods(_) | Query::Pod(_) => {
                return Err(io::ErrorKind::Unsupported.into());
            }
        })
    }
}

/// Asking netlink about UDP sockets could load a module.
fn is_udp_only(socket: &mut Socket, port: u16) -> io::Result<bool> {
    let ending = format!(":{port:04X}");
    let has_port = |line: &str| line.split_whitespace().nth(1).is_some_and(|local| local.ends_with(&ending));
    let mut tables = ["/proc/net/udp", "/proc/net/udp6"].into_iter().flat_map(fs::read_to_string);
    Ok(tables.any(|table| table.lines().any(has_port))
        && sockets::listeners(socket)?.iter().all(|listener| listener.address.port != port))
}
