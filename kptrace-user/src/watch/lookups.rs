//! Answers the engine's questions about the node on threads of their own, so that tracing never
//! waits for netlink, `/proc` or another program.

use std::{
    collections::HashMap,
    fs, io,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use super::Events;
use crate::{
    facts::{Answer, Fact, Need, Query, ipvs::Balancing, passage::Fate},
    net::Family,
    netlink::Socket,
    node::{self, classifiers, kube_proxy, links, namespaces, processes, routes, sockets, symbols},
    probes,
    rules::{Printer, Rulebook, legacy, pace, tools},
    time::Moment,
    watch::Event,
};

/// A question that is not asked in time only makes a report less specific.
const QUEUE: usize = 8192;
const MAX_WANTED: usize = 4096;
/// After each answer, its question rests this many times as long as it kept a processor busy. A flood of failures
/// must not keep a troubled node busy with reading its own rules.
const REST: u32 = 4;
const MIN_REST: Duration = Duration::from_millis(20);

pub struct Lookups {
    quick: mpsc::SyncSender<Need>,
    slow: mpsc::SyncSender<Need>,
    rules: mpsc::SyncSender<Need>,
    printing: mpsc::SyncSender<Need>,
    verdicts: mpsc::SyncSender<Need>,
    translations: mpsc::SyncSender<Need>,
}

impl Lookups {
    pub fn start(events: &Events) -> io::Result<Self> {
        let worker = |name: &str| {
            let (sender, needs) = mpsc::sync_channel(QUEUE);
            let events = events.clone();
            thread::Builder::new().name(name.into()).spawn(move || serve(&needs, &events)).map(|_| sender)
        };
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
            rules,
        })
    }

    pub fn ask(&self, need: Need) {
        let worker = match &need.query {
            Query::Owner(_) | Query::Function(_) | Query::KubeProxy(_) | Query::Established(_) => &self.slow,
            Query::RuleText(_) | Query::Iptables(_) | Query::ProxyTargets(_) => &self.printing,
            Query::Evaluation(passage) if passage.fate == Fate::Passed => &self.translations,
            Query::Evaluation(_) => &self.verdicts,
            _ if need.query.is_about_rules() => &self.rules,
            _ => &self.quick,
        };
        let _ = worker.try_send(need);
    }
}

/// The questions that wait, each once however often it was asked.
#[derive(Default)]
pub struct Backlog {
    /// The earliest and the latest moment after which an answer is wanted.
    wanted: HashMap<Query, (Moment, Moment)>,
    /// When each recent question was answered, and until when it rests.
    answered: HashMap<Query, (Moment, Moment)>,
}

impl Backlog {
    /// A question that comes just after its answer has crossed it on the way, and is not answered twice.
    pub fn add(&mut self, Need { query, not_before }: Need) {
        if self.answered.get(&query).is_some_and(|(read_at, rested)| *read_at >= not_before && *rested > Moment::now())
        {
            return;
        }
        if self.wanted.len() >= MAX_WANTED && !self.wanted.contains_key(&query) {
            return;
        }
        let (first, last) = self.wanted.entry(query).or_insert((not_before, not_before));
        (*first, *last) = (not_before.min(*first), not_before.max(*last));
    }

    pub fn forget_answers(&mut self) {
        self.answered.clear();
    }

    /// The question that is due first, and when.
    pub fn next(&self) -> Option<(Query, Moment)> {
        let due = |query, first: &Moment| self.answered.get(query).map_or(*first, |(_, rested)| *first.max(rested));
        self.wanted
            .iter()
            .map(|(query, (first, _))| (query, due(query, first)))
            .min_by_key(|(_, due)| *due)
            .map(|(query, due)| (query.clone(), due))
    }

    /// Takes a question that is due. Returns the moment that its answer may not be older than.
    pub fn take(&mut self, query: &Query, now: Moment) -> Moment {
        let (_, last) = self.wanted.remove(query).unwrap_or_default();
        if last > now {
            self.wanted.insert(query.clone(), (last, last));
        }
        last.min(now)
    }

    pub fn rest(&mut self, fact: &Fact, cost: Duration) {
        let now = Moment::now();
        self.answered.retain(|_, (_, rested)| *rested > now);
        self.answered.insert(fact.query.clone(), (fact.read_at, now + (cost * REST).max(MIN_REST)));
    }
}

fn serve(needs: &Receiver<Need>, events: &Events) {
    let (mut backlog, mut reader) = (Backlog::default(), Reader::new());
    loop {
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
            Some((_, due)) => due.since(now),
            None => Duration::from_secs(3600),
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
}

impl Reader {
    pub fn new() -> Self {
        Self { socket: Socket::new(), rules: Rulebook::new(), printer: Printer::default() }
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
            Query::Neighbour((device, ip)) => Answer::Neighbour(routes::neighbour(socket, *device, *ip)?.into()),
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
