use std::time::Duration;

use super::{
    cluster::{ServiceLookup, Source},
    *,
};
use crate::{
    net::{Address, Namespace},
    time::Moment,
};

const NODE: Namespace = Namespace(1);
const POD: Namespace = Namespace(2);
const SERVICE: Address = Address { ip: std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 96, 0, 1)), port: 443 };

fn at(milliseconds: u64) -> Moment {
    Moment(0) + Duration::from_secs(100) + Duration::from_millis(milliseconds)
}

/// One sysctl's readings: where, when and with what value.
fn store(readings: &[(Namespace, u64, Option<i64>)]) -> Store {
    let mut store = Store::new(NODE);
    for &(namespace, time, value) in readings {
        let query = Query { protocol: Default::default(), namespace, topic: Topic::Sysctl("key".into()) };
        store.insert(Fact { query, read_at: at(time), answer: value.map(|value| Answer::Sysctl(Some(value).into())) });
    }
    store
}

fn confirmed(store: &Store, time: u64) -> Reading<i64> {
    match Facts::new(store, &Gaps::default(), at(time)).confirmed().sysctl("key".into()) {
        Reading::Known(value) => Reading::Known(value.unwrap()),
        Reading::Unreadable => Reading::Unreadable,
        Reading::Pending => Reading::Pending,
    }
}

#[test]
fn a_packet_is_judged_by_what_held_when_it_passed() {
    let store = store(&[(NODE, 0, Some(1)), (NODE, 100, Some(1)), (NODE, 200, Some(0)), (NODE, 300, Some(1))]);
    let values = [50, 150, 250, 301].map(|time| confirmed(&store, time));
    assert_eq!(values, [Reading::Known(1), Reading::Known(0), Reading::Known(1), Reading::Pending]);
}

#[test]
fn an_earlier_answer_serves_only_while_it_is_recent() {
    let (store, gaps) = (store(&[(NODE, 0, Some(1))]), Gaps::default());
    assert_eq!(Facts::new(&store, &gaps, at(1000)).sysctl("key".into()), Reading::Known(&Some(1)));
    assert_eq!(Facts::new(&store, &gaps, at(1001)).sysctl("key".into()), Reading::Pending);
    assert_eq!(gaps.into_needs()[0].not_before, at(1));
}

#[test]
fn each_namespace_has_its_own_facts_and_all_share_the_clusters() {
    let (store, gaps) = (store(&[(NODE, 0, Some(1)), (POD, 0, Some(0))]), Gaps::default());
    let facts = Facts::new(&store, &gaps, at(0));
    assert_eq!(facts.sysctl("key".into()), Reading::Known(&Some(1)));
    assert_eq!(facts.inside(POD).sysctl("key".into()), Reading::Known(&Some(0)));
    let _ = (facts.inside(POD).links(()), facts.inside(POD).services(SERVICE));
    assert_eq!(gaps.into_needs().iter().map(|need| need.query.namespace).collect::<Vec<_>>(), [POD, NODE]);
}

#[test]
fn what_cannot_be_read_is_named_and_not_waited_for() {
    let (mut store, gaps) = (store(&[(NODE, 0, None)]), Gaps::default());
    store.give_up(Need {
        query: Query { protocol: Default::default(), namespace: NODE, topic: Topic::Links(()) },
        not_before: at(0),
    });
    let facts = Facts::new(&store, &gaps, at(0)).confirmed();
    assert_eq!(facts.for_detail().links(()), Reading::Unreadable);
    assert_eq!(facts.sysctl("key".into()), Reading::Unreadable);
    assert_eq!((facts.unknown(), facts.is_waiting()), (vec!["a sysctl"], false));
}

#[test]
fn a_service_that_changed_after_the_packet_is_judged_as_it_was() {
    let mut store = Store::new(NODE);
    for (time, deleted_at) in [(0, None), (200, Some(at(100)))] {
        let (source, matches) = (Source::Api, Vec::new());
        let lookup = ServiceLookup { source, is_live: true, wrong_cluster: None, matches, node: None, deleted_at };
        let query = Query { protocol: Default::default(), namespace: NODE, topic: Topic::Services(SERVICE) };
        store.insert(Fact { query, read_at: at(time), answer: Some(Answer::Services(lookup.into())) });
    }
    let seen_at = |time| {
        let gaps = Gaps::default();
        let facts = Facts::new(&store, &gaps, at(time)).confirmed();
        (facts.services(SERVICE).known().unwrap().deleted_at.is_some(), facts.has_any_changed())
    };
    assert_eq!([seen_at(50), seen_at(150)], [(false, true), (true, false)]);
}
