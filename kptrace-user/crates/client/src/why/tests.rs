use std::{collections::HashSet, sync::Arc};

use kubernetes::{Catalog, pods::Pod, policy::Policies};
use model::{
    check::{Probe, State},
    net::Address,
    net::Protocol,
    report::Report,
};
use recording::sample;
use serde_json::{Value, json};

use super::{
    Target,
    judge::Try,
    round::{Made, Plan, own_report},
    source::Source,
    sweep::plan::{self, Node},
};

#[test]
fn targets_are_read_as_people_type_them() {
    let read = |text: &str| match text.parse() {
        Ok(Target::Service(name, port)) => format!("Service {} {port:?}", name.in_namespace(&"own".into())),
        Ok(Target::Pod(name, port)) => format!("pod {} {port:?}", name.in_namespace(&"own".into())),
        Ok(Target::Dns) => unreachable!("only a flag asks for DNS"),
        Ok(Target::Host(host, port)) => format!("host {host} {port}"),
        Err(_) => "refused".into(),
    };
    for (text, expected) in [
        ("svc/db", "Service own/db None"),
        ("db", "Service own/db None"),
        ("shop/db:5432", r#"Service shop/db Some("5432")"#),
        ("service/db.shop:sql", r#"Service shop/db Some("sql")"#),
        ("pod/shop/db-0:5432", r#"pod shop/db-0 Some("5432")"#),
        ("db.shop:5432", "host db.shop 5432"),
        ("db:5432", "host db 5432"),
        ("[fd00::1]:80", "host fd00::1 80"),
    ] {
        assert_eq!(read(text), expected);
    }
    for text in ["", "db:0", "db:70000", "db:", "10.0.0.1", "10.0.0.1:0", "node/a:80", "http://db:80", "a b:80"] {
        assert_eq!(read(text), "refused", "{text}");
    }
}

/// A pod's connection that was answered, with the probe and the plan that it would have.
fn answered() -> (Plan, Probe, Arc<Report>) {
    let (start, inputs) = sample::inputs(&sample::SCENARIOS["healthy-client-is-pod/iptables-nft/default.kpt"]);
    let mut engine = engine::Engine::new(start);
    inputs.into_iter().for_each(|input| engine.feed(input));
    engine.finish();
    let report = sample::closed(&engine.records).remove(0);
    let pod = Pod { node: Some(report.node.clone()), addresses: vec![report.client.ip], ..Pod::default() };
    let source = Arc::new(Source::of_pod(pod).unwrap());
    let plan = Plan {
        protocol: Protocol::Tcp,
        source,
        destination: report.destination,
        service: report.service.clone(),
        endpoint: None,
    };
    let probe =
        Probe { source_port: report.client.port, started_at: Some(report.time), ..Probe::new(report.destination) };
    (plan, probe, report)
}

#[test]
fn another_connection_with_the_same_source_port_is_not_the_probe() {
    let (plan, probe, own) = answered();
    let later = Report { time: own.time + std::time::Duration::from_millis(300), ..Report::clone(&own) };
    let stranger = Report { client: Address { ip: [10, 9, 9, 9].into(), ..own.client }, ..Report::clone(&own) };
    let reports = [stranger.into(), later.into(), own.clone()];
    assert!(Arc::ptr_eq(own_report(&plan, &probe, reports.iter()).unwrap(), &own));
    assert!(own_report(&plan, &probe, reports[..1].iter()).is_none());
}

#[test]
fn a_sidecar_that_takes_the_connection_proves_nothing() {
    let (plan, probe, report) = answered();
    let state = |accepted_at, report| {
        Try::of(Made { plan: plan.clone(), probe: Some(Probe { accepted_at, ..probe.clone() }), report }).verdict.state
    };
    assert_eq!(state(Some(Address { ip: [127, 0, 0, 1].into(), port: 15001 }), None), State::Unknown);
    // A pod may be its own endpoint.
    assert_eq!(state(report.dnat, Some(report.clone())), State::Ok);
    assert_eq!(state(None, Some(report)), State::Ok);
}

/// Each node has three pods, and each pod a Service.
fn cluster(nodes: u16) -> (Vec<Node>, Vec<Pod>, Catalog) {
    let (mut pods, mut items) = (Vec::new(), Vec::new());
    for (node, number) in (0..nodes).flat_map(|node| (0..3).map(move |number| (node, number))) {
        let (name, [high, low]) = (format!("p{node}-{number}"), node.to_be_bytes());
        let (ip, node) = (format!("10.{high}.{low}.{}", number + 2), format!("n{node:04}"));
        let spec = json!({"clusterIP": format!("11.{high}.{low}.{number}"), "ports": [{"port": 80}]});
        items.push(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}));
        let pod = json!({"kind": "Pod", "namespace": "default", "name": name});
        items.push(json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "ports": [{"port": 80}], "endpoints": [{"addresses": [ip], "nodeName": node, "targetRef": pod}],
        }));
        pods.push(Pod {
            name: format!("default/{name}").parse().unwrap(),
            labels: [("number".into(), number.to_string())].into(),
            node: Some(node.into()),
            addresses: vec![ip.parse().unwrap()],
            is_ready: true,
            state: "Running".into(),
            ..Pod::default()
        });
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(std::io::BufWriter::new(&mut file), &json!({"kind": "List", "items": items})).unwrap();
    let node = |number| Node { name: format!("n{number:04}").into(), addresses: Vec::new(), has_agent: true };
    ((0..nodes).map(node).collect(), pods, kubernetes::file::read(file.path()).unwrap())
}

#[test]
fn a_sweep_grows_linearly_and_leaves_no_node_out() {
    for count in [3, 100] {
        let (nodes, pods, catalog) = cluster(count);
        let sweep = plan::plan(Protocol::Tcp, &nodes, &pods, &catalog, &Policies::new(Vec::new(), None));
        assert_eq!(sweep.plans.len(), 12 * nodes.len());
        assert!(sweep.selection.values().all(|addresses| addresses.len() <= 12) && sweep.limits.is_empty());
        let reached: HashSet<_> = sweep.plans.iter().filter_map(|plan| plan.endpoint.as_ref()?.node()).collect();
        assert_eq!(reached.len(), nodes.len());
    }
}

#[test]
fn a_sweep_plans_nothing_that_a_policy_denies() {
    let (nodes, pods, catalog) = cluster(3);
    let deny = |number: &str, kind: &str| -> Value {
        json!({"metadata": {"name": kind}, "spec": {"podSelector": {"matchLabels": {"number": number}}, "policyTypes": [kind]}})
    };
    let policies = [deny("0", "Ingress"), deny("1", "Egress")].map(|it| serde_json::from_value(it).unwrap());
    let sweep = plan::plan(Protocol::Tcp, &nodes, &pods, &catalog, &Policies::new(policies.into(), None));
    assert_eq!(sweep.plans.len(), 12 * nodes.len());
    for Plan { source, service, .. } in &sweep.plans {
        assert!(!source.to_string().contains("-1 ") && !service.as_ref().unwrap().name.name.ends_with("-0"));
    }
}
