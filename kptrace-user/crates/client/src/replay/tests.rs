use jiff::tz::{self, TimeZone};
use recording::sample;

use super::*;

fn everything() -> Selection {
    let (namespace, services, from_pods, to_pods, labels) = Default::default();
    let (protocol, ports, from, not_from, to, causes, since, until) = Default::default();
    let named = Named { namespace, services, from_pods, to_pods, labels };
    Selection { protocol, ports, named, from, not_from, to, causes, since, until }
}

/// Requires just those attempts of the sample to pass that are `expected`, which must be neither all nor none.
fn check(edit: impl FnOnce(&mut Selection), expected: impl Fn(&Report) -> bool) {
    let (mut selection, mut records) = (everything(), sample::replay(sample::CLUSTER_1).unwrap());
    edit(&mut selection);
    let (mut filter, all) = (Filter::new(selection).unwrap().unwrap(), sample::closed(&records));
    records.retain(|record| filter.passes(record));
    let wanted: Vec<_> = all.iter().filter(|report| expected(report)).map(|report| report.id.clone()).collect();
    assert_eq!(Vec::from_iter(sample::closed(&records).iter().map(|report| report.id.clone())), wanted);
    assert!(!wanted.is_empty() && wanted.len() < all.len(), "{:?}", filter.narrowing().words);
}

#[test]
fn each_flag_selects_its_attempts() {
    let mut all = sample::closed(&sample::replay(sample::CLUSTER_1).unwrap());
    all.sort_by_key(|report| report.time);
    let one = all.iter().find(|report| report.cause.is_some() && report.pod.is_some()).unwrap();
    let (code, middle) = (one.cause.as_ref().unwrap().code, all[all.len() / 2].time);
    check(|it| it.causes = vec![code], |report| report.cause.as_ref().is_some_and(|cause| cause.code == code));
    check(|it| it.to = vec![one.destination.ip.into()], |report| report.destination.ip == one.destination.ip);
    check(|it| it.until = Some(middle), |report| report.time <= middle);
    check(|it| it.since = Some(middle), |report| report.path.last().is_some_and(|last| last.time >= middle));
}

#[test]
fn ports_and_services_add_up_and_the_rest_narrows() {
    let report = sample::reports().into_iter().find(|report| report.pod.is_some()).unwrap();
    let (service, port) = (&report.service.as_ref().unwrap().name, report.destination.port);
    let passes = |edit: &dyn Fn(&mut Selection)| {
        let mut selection = Selection { ports: vec![1..=1], ..everything() };
        edit(&mut selection);
        Filter::new(selection).unwrap().unwrap().passes(&Record::Attempt(report.clone()))
    };
    assert!(!passes(&|_| {}) && passes(&|it| it.ports.push(port..=port)));
    assert!(passes(&|it| it.named.services.push(service.name.parse().unwrap())));
    assert!(passes(&|it| it.named.namespace = Some(service.namespace.clone())));
    assert!(!passes(&|it| it.named.services.push(format!("other/{}", service.name).parse().unwrap())));
    assert!(!passes(&|it| (it.ports, it.protocol) = (Vec::new(), Some(Protocol::Udp))));
    assert!(!passes(&|it| (it.ports, it.not_from) = (Vec::new(), vec![report.client.ip.into()])));
    assert!(passes(&|it| (it.ports, it.from) = (Vec::new(), vec![report.client.ip.into()])));
    let pod = &report.pod.as_ref().unwrap().name;
    for (name, is_it) in [(pod.to_string(), true), (format!("pod/{}", pod.name), true), (format!("{pod}-2"), false)] {
        assert_eq!(passes(&|it| (it.ports, it.named.to_pods) = (Vec::new(), vec![name.parse().unwrap()])), is_it);
    }
    assert!(Filter::new(everything()).unwrap().is_none());
}

#[test]
fn a_workload_has_its_own_pods_and_not_its_namesakes() {
    let has = |name: &str, pod| is_pod_of(&name.parse().unwrap(), pod);
    assert!(has("deploy/front", "front-7d9c6b5f44-x2k9p") && has("sts/db", "db-0") && has("ds/agent", "agent-x2k9p"));
    assert!(!has("deploy/front", "front-api-7d9c6b5f44-x2k9p") && !has("deploy/front", "front-cache-x2k9p"));
    assert!(!has("sts/db", "db-backup-0") && !has("front", "front-0"));
}

#[test]
fn times_are_read_as_people_give_them() {
    let [start, now] = ["2026-03-01T22:00:00Z", "2026-03-02T08:00:00Z"].map(|text| text.parse().unwrap());
    let read =
        |text: &str| Some(text.parse::<When>().ok()?.resolve(start, now, &TimeZone::fixed(tz::offset(1)))?.to_string());
    for text in
        ["3:10", "03:10:00", "2026-03-02 03:10", "2026-03-02T02:10:00Z", "2026-03-02 02:10:00 UTC", "5h50m", "350m ago"]
    {
        assert_eq!(read(text).as_deref(), Some("2026-03-02T02:10:00Z"), "{text}");
    }
    assert_eq!(read("22:30").as_deref(), Some("2026-03-01T21:30:00Z"));
    assert!(["", "10", "25:00", "yesterday", "9999999d"].iter().all(|text| read(text).is_none()));
}
