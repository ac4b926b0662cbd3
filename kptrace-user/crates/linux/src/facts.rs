//! Answers a question about the node from netlink, `/proc` and the node's tools.

use std::{fs, io, sync::Arc};

use model::{
    facts::{Answer, Fact, Query, Topic, ipvs::Balancing, node::NeighbourState},
    net::Family,
    time::Moment,
};

use crate::{
    netlink::Socket,
    node::{self, classifiers, kube_proxy, links, namespaces, processes, routes, sockets, symbols},
    probes,
    rulebook::{Counters, Rulebook, nft, tools},
};

pub struct Reader {
    socket: Socket,
    rules: Rulebook,
    counters: Counters,
}

impl Default for Reader {
    fn default() -> Self {
        Self::sharing(Arc::default())
    }
}

impl Reader {
    /// Readers of one namespace may share what they have read of nftables.
    pub fn sharing(cache: Arc<nft::Cache>) -> Self {
        Self { socket: Socket::new(), rules: Rulebook::sharing(cache), counters: Counters::default() }
    }

    /// Reads what must have been read before a drop, to show that a rule was there and counted it. Returns
    /// when that is next due.
    pub fn follow_rules(&mut self) -> Moment {
        self.rules.date_changes().min(self.counters.sweep())
    }

    pub fn read(&mut self, not_before: Moment, query: Query) -> Fact {
        let is_own = namespaces::at(namespaces::OWN).is_ok_and(|own| own == query.namespace);
        self.rules.start_answer(not_before);
        let answer = match is_own {
            true => self.answer(&query),
            false => namespaces::read_in(query.namespace, || Self::default().answer(&query)),
        };
        let read_at = self.rules.answer_time();
        let tell = |error: &io::Error| log::info!("cannot look up {query:?}: {error}");
        Fact { answer: answer.inspect_err(tell).ok(), query, read_at }
    }

    /// In the namespace of this thread.
    fn answer(&mut self, &Query { protocol, ref topic, .. }: &Query) -> io::Result<Answer> {
        let (socket, rules) = (&mut self.socket, &mut self.rules);
        Ok(match topic {
            Topic::Links(()) => Answer::Links(links::read(socket)?.into()),
            Topic::Wiring(namespace) => Answer::Wiring(namespaces::wiring(socket, *namespace)?.into()),
            Topic::WiredPods(()) => Answer::WiredPods(namespaces::wired_pods(socket)?.into()),
            Topic::XfrmPolicies(()) => Answer::XfrmPolicies(node::xfrm::policies(socket)?.into()),
            Topic::TcpCounter(name) => {
                Answer::TcpCounter(node::socket_tables::tcp_counter(name).ok_or(io::ErrorKind::NotFound)?.into())
            }
            Topic::Listeners(()) => Answer::Listeners(sockets::listeners_of(protocol, socket)?.into()),
            Topic::Established(port) => Answer::Established(sockets::established(socket, *port)?.into()),
            Topic::IsUdpOnly(port) => Answer::IsUdpOnly(is_udp_only(socket, *port)?.into()),
            Topic::Owner(id) => Answer::Owner(processes::owner(*id).ok_or(io::ErrorKind::NotFound)?.into()),
            Topic::Sysctl(path) => match node::sysctl(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Answer::Sysctl(None.into()),
                value => Answer::Sysctl(Some(value?).into()),
            },
            Topic::Routing(ip) => Answer::Routing(routes::covering(socket, *ip)?.into()),
            Topic::Neighbour((device, ip)) => {
                let entry = routes::neighbours(socket, Family::of(*ip))?
                    .into_iter()
                    .find(|it| (it.device, it.ip) == (*device, *ip));
                Answer::Neighbour(entry.map(|entry| entry.state).into())
            }
            Topic::UnresolvedNeighbours(family) => {
                let mut entries = routes::neighbours(socket, *family)?;
                entries.retain(|entry| entry.state != NeighbourState::Known);
                Answer::UnresolvedNeighbours(entries.into())
            }
            Topic::Classifiers(device) => Answer::Classifiers(classifiers::read(socket, *device)?.into()),
            Topic::Function(location) => {
                let address = probes::address_of(*location).ok_or(io::ErrorKind::NotFound)?;
                Answer::Function(symbols::function_at(address)?.into())
            }
            Topic::Balancing(address) => {
                Answer::Balancing(Balancing::of(protocol, *address, &node::ipvs::read()?, &links::read(socket)?).into())
            }
            Topic::KubeProxy(()) => Answer::KubeProxy(kube_proxy::health(socket).into()),
            Topic::Chain(id) => Answer::Chain(rules.chain(id)?.into()),
            Topic::TracedRule(id) => Answer::TracedRule(rules.rule(id)?.into()),
            Topic::Rule(id) => Answer::Rule(rules.rule(id)?.map(|finding| finding.excerpt).into()),
            Topic::Proxy(address) => Answer::Proxy(rules.proxy(protocol, *address)?.into()),
            Topic::ProxyTargets(address) => Answer::ProxyTargets(rules.is_proxy_target(*address)?.into()),
            Topic::InputRules((family, port)) => {
                Answer::InputRules(rules.input_rules(protocol, *family, *port)?.into())
            }
            Topic::Backends(family) => Answer::Backends(rules.backends(*family)?.into()),
            Topic::Evaluation(query) => Answer::Evaluation(rules.evaluate(query)?.into()),
            Topic::LinkEvaluation((query, port)) => {
                Answer::LinkEvaluation(rules.evaluate_link(query, port.as_deref())?.into())
            }
            Topic::PodNetwork(family) => Answer::PodNetwork(rules.pod_network(*family)?.into()),
            Topic::ProxyPorts(address) => Answer::ProxyPorts(rules.proxy_ports(*address)?.into()),
            Topic::TunnelPeers(device) => Answer::TunnelPeers(routes::tunnel_peers(socket, *device)?.into()),
            Topic::Counter(place) => Answer::Counter(self.counters.of(place)?.into()),
            Topic::Iptables((backend, family)) => Answer::Iptables(tools::iptables(*backend, *family).into()),
            Topic::RuleText(_)
            | Topic::Hazards(_)
            | Topic::Services(_)
            | Topic::PortUses(_)
            | Topic::PortsAt(_)
            | Topic::SelectedPods(_)
            | Topic::Nodes(())
            | Topic::PodAt(_)
            | Topic::Pod(_) => {
                return Err(io::ErrorKind::Unsupported.into());
            }
        })
    }
}

/// Asking netlink about UDP sockets could load a module.
fn is_udp_only(socket: &mut Socket, port: u16) -> io::Result<bool> {
    let ending = format!(":{port:04X}");
    let has_port = |line: &str| line.split_whitespace().nth(1).is_some_and(|local| local.ends_with(&ending));
    let mut tables =
        ["/proc/thread-self/net/udp", "/proc/thread-self/net/udp6"].into_iter().flat_map(fs::read_to_string);
    Ok(tables.any(|table| table.lines().any(has_port))
        && sockets::listeners(socket)?.iter().all(|listener| listener.address.port != port))
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        process::{Command, Stdio},
    };

    use model::{
        facts::rules::{Backend, TableId},
        net::{Namespace, Protocol},
    };

    use super::*;

    #[test]
    fn another_namespace_answers_with_its_own_facts() {
        let setup = "ip link set lo up && ip route add blackhole 198.51.100.0/24 && echo 99 > /proc/sys/net/ipv4/ip_default_ttl \
                     && iptables-nft -P FORWARD DROP && echo ready && cat";
        let mut command = Command::new("unshare");
        let mut pod =
            command.args(["--net", "sh", "-c", setup]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(
            BufReader::new(pod.stdout.take().unwrap()).lines().next().expect("this test needs root").unwrap(),
            "ready"
        );
        let [inside, own] =
            [format!("/proc/{}/ns/net", pod.id()), namespaces::OWN.into()].map(|it| namespaces::at(it).unwrap());

        let ask = |namespace: Namespace, topic| {
            Reader::default().read(host::now(), Query { namespace, protocol: Protocol::Tcp, topic }).answer.unwrap()
        };
        let ttl = || Topic::Sysctl("net/ipv4/ip_default_ttl".into());
        assert_eq!(ask(inside, ttl()), Answer::Sysctl(Some(99).into()));
        assert_ne!(ask(own, ttl()), ask(inside, ttl()));
        assert_eq!(ask(inside, Topic::Sysctl("net/ipv4/no_such_setting".into())), Answer::Sysctl(None.into()));
        let Answer::Routing(routing) = ask(inside, Topic::Routing([198, 51, 100, 1].into())) else { panic!() };
        assert_eq!(
            routing.routes.iter().map(|route| route.network.to_string()).collect::<Vec<_>>(),
            ["198.51.100.0/24"]
        );
        let forward = TableId::new(Backend::IptablesNft, Family::Ipv4, "filter").chain("FORWARD");
        let Answer::Chain(chain) = ask(inside, Topic::Chain(forward)) else { panic!() };
        assert!(chain.as_ref().as_ref().unwrap().drops_by_policy);
        drop(pod.stdin.take());
        pod.wait().unwrap();
    }
}
