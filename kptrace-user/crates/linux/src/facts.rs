//! Answers a question about the node from netlink, `/proc` and the node's tools.

use std::{fs, io};

use model::{
    facts::{Answer, Fact, Query, ipvs::Balancing, node::NeighbourState},
    net::Family,
    time::Moment,
};

use crate::{
    netlink::Socket,
    node::{self, classifiers, kube_proxy, links, namespaces, processes, routes, sockets, symbols},
    probes,
    rulebook::{Counters, Printer, Rulebook, tools},
};

pub struct Reader {
    socket: Socket,
    rules: Rulebook,
    printer: Printer,
    pub counters: Counters,
}

impl Reader {
    pub fn new() -> Self {
        Self { socket: Socket::new(), rules: Rulebook::new(), printer: Printer::default(), counters: Counters::new() }
    }

    pub fn read(&mut self, not_before: Moment, query: Query) -> Fact {
        let read_at = if query.is_about_rules() { self.rules.refresh(not_before) } else { host::now() };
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
            Query::Evaluation(query) => Answer::Evaluation(rules.evaluate(query)?.into()),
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
