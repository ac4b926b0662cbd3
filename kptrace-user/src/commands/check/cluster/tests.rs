use model::{
    check::{Kind, Offer, State},
    report::Outcome,
};
use output::story::Look;
use proptest::prelude::*;
use recording::sample;

use super::*;

/// In the stored recording, master3's SYN is dropped by master1, and master1's passes master3.
const FAILING: u16 = 40007;
const WORKING: u16 = 40009;

fn cell(node: &str, reports: &[Report]) -> Cell {
    let probe = |report: &Report| Probe {
        source_port: report.client.port,
        destination: report.destination,
        failure: report.cause.as_ref().map(|_| "got no answer in 4s".into()),
        is_undecided: false,
        is_unrouted: false,
    };
    let (first, probes) = (&reports[0], reports.iter().map(probe).collect::<Vec<_>>());
    let service = first.service.clone();
    let offer =
        Offer { port: 30465, service, destinations: vec![first.destination], verdict: None, has_listener: false };
    let reports: Vec<_> = reports.iter().cloned().map(Arc::new).collect();
    let trials =
        reports.iter().zip(&probes).map(|(report, probe)| Trial { client: &report.node, probe, report: Some(report) });
    judge::cell(&node.into(), &offer, trials.collect())
}

fn report(port: u16) -> Report {
    Report::clone(&sample::joined(port))
}

fn aspect(kind: Kind, subject: &str, lines: &[&str]) -> Aspect {
    Aspect { kind, subject: subject.into(), lines: Some(lines.iter().map(ToString::to_string).collect()) }
}

#[test]
fn a_failing_node_is_set_beside_its_twin() {
    let mut cells = vec![cell("master1", &[report(FAILING)]), cell("master3", &[report(WORKING)])];
    let mut differences = difference::find(&cells);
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
    cells.extend(others.iter().map(|node| Cell { node: node.clone(), ..cell("master3", &[report(WORKING)]) }));
    let nodes = ["master1".into(), "master3".into()].into_iter().chain(others).collect();
    let grid = Grid::new(nodes, Vec::new(), cells, differences, Vec::new());
    insta::assert_snapshot!(table::text(&grid, Look { width: 100, has_colour: false }));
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
