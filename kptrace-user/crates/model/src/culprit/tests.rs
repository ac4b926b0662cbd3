use std::collections::BTreeSet;

use super::*;
use crate::report::CauseCode::{self, *};

/// "web-1@a" is a pod of the Service web, on the node a.
fn pod(name: &str) -> (Peer, Option<ObjectName>) {
    let (name, node) = name.split_once('@').unwrap();
    let object = |name: &str| Some(ObjectName { namespace: "shop".into(), name: name.into() });
    (Peer { pod: object(name), ip: None, node: Some(node.into()) }, object(name.split('-').next().unwrap()))
}

fn failing(kind: fn(Peer) -> Culprit, code: CauseCode, names: &str) -> Vec<Failure> {
    names
        .split(' ')
        .map(pod)
        .map(|(peer, service)| Failure { culprit: kind(peer), code: Some(code), service })
        .collect()
}

#[track_caller]
fn check(failures: Vec<Failure>, working: &str, expected: &[&str]) {
    let answers: Vec<_> =
        working.split_whitespace().map(pod).map(|(server, service)| Answer { server, service }).collect();
    let found: BTreeSet<_> = shared(failures, &answers).values().map(ToString::to_string).collect();
    assert_eq!(Vec::from_iter(found), expected);
}

#[test]
fn a_service_is_at_fault_only_if_none_of_its_pods_is_sound() {
    let closed = |names| failing(Culprit::Pod, TargetPortClosed, names);
    check(closed("web-1@a"), "web-2@b", &["pod shop/web-1"]);
    check(closed("web-1@a web-2@b"), "web-3@c", &["pod shop/web-1", "pod shop/web-2"]);
    check(closed("web-1@a web-2@b"), "db-1@c", &["Service shop/web"]);
    // The same pods answer on another port of the Service.
    check(closed("web-1@a web-2@b"), "web-1@a", &["Service shop/web"]);
    let unlike = [closed("web-1@a"), failing(Culprit::Pod, FirewallDrop, "web-2@b")].concat();
    check(unlike, "", &["pod shop/web-1", "pod shop/web-2"]);
}

#[test]
fn a_node_is_at_fault_for_its_pods_only_if_none_can_be_reached() {
    let silent = || failing(Culprit::Pod, NeighbourUnreachable, "web-1@a db-1@a");
    check(silent(), "web-2@b", &["a"]);
    check(silent(), "mail-1@a", &["pod shop/db-1", "pod shop/web-1"]);
    check(failing(Culprit::Pod, TargetPortClosed, "web-1@a db-1@a"), "", &["pod shop/db-1", "pod shop/web-1"]);
}

#[test]
fn an_untraced_node_is_not_blamed_for_silence_alone() {
    let silent = |names| failing(Culprit::Untraced, NoReply, names);
    check(silent("web-1@a"), "", &["pod shop/web-1 on a or the way to it"]);
    check(silent("web-1@a web-2@a"), "", &["a or the way to it"]);
    let node = Failure { culprit: Culprit::node(&"a".into()), code: None, service: None };
    check([silent("web-1@a"), vec![node]].concat(), "", &["a"]);
}

#[test]
fn broken_links_are_grouped_by_the_node_that_they_share() {
    let lost = |links: &str| {
        let way = |link: &str| Culprit::way(&link[..1].into(), &link[1..].into());
        links.split(' ').map(|link| Failure { culprit: way(link), code: Some(LostInTransit), service: None }).collect()
    };
    check(lost("ab"), "", &["the way from a to b"]);
    check(lost("ab ba"), "", &["the way between a and b"]);
    check(lost("ab cb"), "", &["the way to b"]);
    check(lost("ba bc"), "", &["the way from b"]);
    check(lost("ab cb ba bc"), "", &["the way to and from b"]);
    check(lost("ab cb de"), "", &["the way from d to e", "the way to b"]);
    check(lost("ca da ea fa cb db eb fb"), "", &["the way to a", "the way to b"]);
    check(lost("ab ac ba bc ca cb"), "", &["the network between the nodes"]);
}

#[test]
fn what_vanished_is_put_down_to_a_fault_that_was_seen_there() {
    let (unseen, seen) =
        (failing(Culprit::Untraced, NoReply, "web-1@a"), failing(Culprit::Pod, FirewallDrop, "web-1@a"));
    check([unseen, seen].concat(), "web-2@b", &["pod shop/web-1"]);
    let failure = |culprit, code| Failure { culprit, code: Some(code), service: None };
    let (a, b) = ("a".into(), "b".into());
    let lost = failure(Culprit::way(&a, &b), LostInTransit);
    check(vec![lost.clone(), failure(Culprit::node(&a), NoRoute)], "", &["a"]);
    check(vec![lost, failure(Culprit::node(&a), StaleRule)], "", &["a", "the way from a to b"]);
}
