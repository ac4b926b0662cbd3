use model::{
    check::{Endpoint, Kind, Offer, State},
    facts::cluster::Source,
    net::Family,
    net::Protocol,
    report::{CauseCode, NodeProblem, Outcome, Pod, Service},
};
use output::story::Look;
use proptest::prelude::*;
use recording::sample;

use super::{plan::clients_of, *};

/// In the stored recording, master3's SYN is dropped by master1, and master1's passes master3.
const FAILING: u16 = 40007;
const WORKING: u16 = 40009;
const NARROW: Look = Look { width: 80, has_colour: false };

fn probe(destination: Address, fails: bool) -> Probe {
    let failure = fails.then(|| "got no answer in 4s".into());
    Probe { failure, ..Probe::new(destination) }
}

fn cell(node: &str, reports: &[Report]) -> grid::Cell {
    cell_with(node, reports, |probe| probe)
}

fn cell_with(node: &str, reports: &[Report], change: impl Fn(Probe) -> Probe) -> grid::Cell {
    let probes: Vec<_> =
        reports.iter().map(|report| probe(report.destination, report.cause.is_some())).map(change).collect();
    let (service, destinations) = (reports[0].service.clone(), vec![reports[0].destination]);
    let offers = vec![Offer { port: 30465, service, destinations, ..Offer::default() }];
    let reports: Vec<_> = reports.iter().cloned().map(Arc::new).collect();
    let trials =
        reports.iter().zip(&probes).map(|(report, probe)| Trial { client: &report.node, probe, report: Some(report) });
    judge::cells(&[Node { name: node.into(), addresses: Vec::new(), has_agent: true, offers }], trials).remove(0)
}

fn report(port: u16) -> Report {
    Report::clone(&sample::joined(port))
}

/// Nodes "node0" and up, of which the first has no agent. Each Service has a pod on each of the first three.
fn cluster(size: u8, services: u16) -> Vec<Node> {
    let node = |number: u8| {
        let ip = [192, 168, 0, number].into();
        let offer = |service: u16| {
            let name = format!("a-long-namespace/a-service-with-a-very-long-name-{service}").parse().unwrap();
            let endpoint = |node: u8| Endpoint {
                address: Address { ip: [10, 0, node, service as u8].into(), port: 80 },
                pod: Some(Pod {
                    name: format!("shop/pod-{service}-{node}").parse().unwrap(),
                    node: Some(format!("node{node}").into()),
                }),
                is_stale: false,
            };
            Offer {
                port: 30000 + service,
                service: Some(Service { name, port_name: None, source: Source::Api }),
                destinations: vec![Address { ip, port: 30000 + service }],
                families: vec![Family::Ipv4],
                endpoints: (0..3).map(endpoint).collect(),
                ..Offer::default()
            }
        };
        let offers = (0..services).filter(|_| number > 0).map(offer).collect();
        Node { name: format!("node{number}").into(), addresses: vec![ip], has_agent: number > 0, offers }
    };
    (0..size).map(node).collect()
}

/// `end` gets each connection of the plan, and its number among those of its client. Nothing is traced.
fn check(mut nodes: Vec<Node>, end: impl Fn(Address, usize) -> Probe) -> Grid {
    plan::speak_for_the_absent(&mut nodes);
    let plan = BTreeMap::from_iter(plan::targets(&nodes));
    let ended =
        plan.iter().flat_map(|(client, all)| all.iter().enumerate().map(move |(number, to)| (client, *to, number)));
    let probes: Vec<_> = ended.map(|(client, to, number)| (client, end(to, number))).collect();
    let cells = judge::cells(&nodes, probes.iter().map(|(client, probe)| Trial { client, probe, report: None }));
    let absent = grid::Absent { node: "node0".into(), problem: NodeProblem::Down, reason: "node0 is down".into() };
    Grid::new(
        Protocol::Tcp,
        nodes.iter().skip(1).map(|node| node.name.clone()).collect(),
        vec![absent],
        cells,
        Vec::new(),
    )
}

fn culprits(grid: &Grid) -> Vec<String> {
    grid.blames.iter().map(|blame| blame.culprit.to_string()).collect()
}

fn is_in(address: Address, network: &str) -> bool {
    network.parse::<ipnet::IpNet>().unwrap().contains(&address.ip)
}

#[test]
fn a_node_without_an_agent_is_judged_by_its_twins() {
    let healthy = check(cluster(3, 1), |to, _| probe(to, false));
    assert_eq!((healthy.state, culprits(&healthy).len()), (State::Unknown, 0));
    assert!(healthy.cells.iter().all(|cell| cell.verdict.state == State::Ok) && healthy.cells.len() == 3);

    let silent = check(cluster(3, 1), |to, _| probe(to, is_in(to, "192.168.0.0/32") || is_in(to, "10.0.0.0/24")));
    assert_eq!((silent.state, culprits(&silent)), (State::Critical, vec!["node0".into()]));
}

#[test]
fn a_node_without_an_agent_is_not_blamed_for_a_bad_pod() {
    // By chance, the node sends most connections to the pod that is dead.
    let fails = |to, number| is_in(to, "10.0.2.0/24") || is_in(to, "192.168.0.0/32") && number % 3 > 0;
    let grid = check(cluster(3, 1), |to, number| probe(to, fails(to, number)));
    assert_eq!(culprits(&grid), ["pod shop/pod-0-2 on node2 or the way to it"]);
    let grid = check(cluster(3, 1), |to, _| probe(to, is_in(to, "10.0.0.0/16") || is_in(to, "192.168.0.0/32")));
    assert!(!culprits(&grid).contains(&"node0".into()), "{:?}", culprits(&grid));
}

#[test]
fn a_node_without_an_agent_or_a_local_pod_is_as_designed() {
    for (pod_on, state) in [("node1", State::Ok), ("node0", State::Critical)] {
        let mut nodes = cluster(3, 1);
        nodes.iter_mut().flat_map(|node| &mut node.offers).for_each(|it| it.served_on = Some(vec![pod_on.into()]));
        assert_eq!(check(nodes, |to, _| probe(to, is_in(to, "192.168.0.0/32"))).cells[0].verdict.state, state);
    }
}

#[test]
fn a_pod_that_has_left_its_service_is_no_culprit() {
    let has_gone = |to| is_in(to, "10.0.2.0/24");
    let grid = check(cluster(3, 1), |to, _| Probe { has_departed: has_gone(to), ..probe(to, has_gone(to)) });
    assert!(grid.blames.is_empty() && grid.cells.iter().all(|cell| cell.verdict.state == State::Ok));
}

#[test]
fn a_change_of_endpoints_excuses_only_what_it_can_cause() {
    let state = |code, has_rule: bool, has_service_changed| {
        let mut failed = report(FAILING);
        failed.cause.as_mut().unwrap().code = code;
        failed.rule = failed.rule.filter(|_| has_rule);
        cell_with("master1", &[failed], |probe| Probe { has_service_changed, ..probe }).verdict.state
    };
    assert_eq!(state(CauseCode::NoEndpoints, true, true), State::Unknown);
    assert_eq!(state(CauseCode::FirewallReject, false, true), State::Unknown);
    assert_eq!(state(CauseCode::NoEndpoints, true, false), State::Critical);
    assert_eq!(state(CauseCode::FirewallReject, true, true), State::Critical);
    assert_eq!(state(CauseCode::FirewallDrop, false, true), State::Critical);
    assert_eq!(state(CauseCode::StaleConntrack, false, false), State::Unknown);
}

#[test]
fn a_large_cluster_fits_a_small_terminal() {
    let fails = |to: Address| is_in(to, "192.168.0.0/32") && to.port < 30020 || is_in(to, "10.0.2.150/32");
    let text = text::text(&check(cluster(100, 200), |to, _| probe(to, fails(to))), NARROW);
    assert!(text.lines().skip(1).all(|line| line.chars().count() <= NARROW.width), "{text}");
    insta::assert_snapshot!(text);
}

fn aspect(kind: Kind, subject: &str, lines: &[&str]) -> Aspect {
    Aspect { kind, subject: subject.into(), lines: Some(lines.iter().map(ToString::to_string).collect()) }
}

#[test]
fn a_failing_node_is_set_beside_its_twin() {
    let mut cells = vec![cell("master1", &[report(FAILING)]), cell("master3", &[report(WORKING)])];
    let mut differences = difference::find(&cells, &[]);
    let aspects = |forward: &[&str], filter| {
        [
            aspect(Kind::BaseChain, "iptables-nft filter/FORWARD", forward),
            aspect(Kind::Setting, "the sysctls", &[filter]),
        ]
    };
    let jump = "-A FORWARD -j KUBE-FORWARD";
    differences[0].compare(
        &aspects(&["-A FORWARD -m comment --comment \"\x1b[2J|\" -j DROP", jump], "rp_filter = 1"),
        &aspects(&[jump], "rp_filter = 2"),
    );
    let others: Vec<SmolStr> = (0..20).map(|number| format!("worker{number}").into()).collect();
    cells.extend(others.iter().map(|node| grid::Cell { node: node.clone(), ..cell("master3", &[report(WORKING)]) }));
    let nodes = ["master1".into(), "master3".into()].into_iter().chain(others).collect();
    let grid = Grid { differences, ..Grid::new(Protocol::Tcp, nodes, Vec::new(), cells, Vec::new()) };
    insta::assert_snapshot!(text::text(&grid, Look { width: 100, has_colour: false }));
}

#[test]
fn a_clients_own_firewall_condemns_nobody() {
    let mut stopped = report(FAILING);
    stopped.hops[0].outcome = Outcome::Dropped;
    assert_eq!(cell("master1", std::slice::from_ref(&stopped)).verdict.state, State::Unknown);
    assert_eq!(cell("master1", &[stopped, report(40002)]).verdict.state, State::Ok);
    assert_eq!(cell("master1", &[report(FAILING), report(40002)]).verdict.state, State::Critical);
}

#[test]
fn what_could_not_be_read_is_no_difference() {
    let base = aspect(Kind::BaseChain, "filter/FORWARD", &["-P FORWARD DROP"]);
    let (unread, other) = (Aspect { lines: None, ..base.clone() }, aspect(Kind::Chain, "filter/cali-1", &["-j DROP"]));
    assert_eq!(difference::differing(&[base.clone(), other], &[unread]), []);
    assert_eq!(difference::differing(&[base], &[])[0].1.only_on_failing, ["-P FORWARD DROP"]);
}

proptest! {
    #![proptest_config(model::testing::seeded())]

    #[test]
    fn each_node_is_tried_by_two_others_and_tries_two(size in 3usize..300) {
        let mut tries = vec![0; size];
        for place in 0..size {
            let clients: HashSet<_> = clients_of(place, size).collect();
            prop_assert!(clients.len() == 2 && !clients.contains(&place));
            clients.into_iter().for_each(|client| tries[client] += 1);
        }
        prop_assert_eq!(tries, vec![2; size]);
    }

    #[test]
    fn chains_differ_exactly_when_their_rules_or_order_do(
        own in prop::sample::subsequence(vec!["a", "b", "c", "d"], 0..=4).prop_shuffle(),
        others in prop::sample::subsequence(vec!["a", "b", "c", "d"], 0..=4).prop_shuffle(),
    ) {
        let found = difference::differing(&[aspect(Kind::Chain, "chain", &own)], &[aspect(Kind::Chain, "chain", &others)]);
        prop_assert_eq!(found.is_empty(), own == others);
        for (_, differs) in found.iter().filter(|(_, differs)| !differs.is_order) {
            prop_assert!(differs.only_on_failing.iter().all(|line| own.contains(&&**line) && !others.contains(&&**line)));
        }
    }
}
