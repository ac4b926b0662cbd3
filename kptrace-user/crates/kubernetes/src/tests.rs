//! What a Service intends must be what kube-proxy takes it to intend.

use std::time::Duration;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use model::{
    facts::{
        ObjectName,
        cluster::{Role, ServicePort},
    },
    net::Address,
    net::Protocol,
    time::Moment,
};
use serde_json::{Value, from_value, json};

use crate::{
    Catalog,
    convert::{self, ListsEndpoints},
};

const NOW: Moment = Moment(1_000_000_000_000);

fn name(name: &str) -> ObjectName {
    format!("default/{name}").parse().unwrap()
}

fn address(text: &str) -> Address {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}

fn add_service(catalog: &mut Catalog, own_name: &str, mut spec: Value, status: Value) {
    spec["ports"] = json!([{"port": 80, "targetPort": 8080, "nodePort": 30080}]);
    let service = from_value(json!({"metadata": {"name": own_name}, "spec": spec, "status": status})).unwrap();
    catalog.set_service(name(own_name), Some(convert::service(service)), None);
}

fn with_service(spec: Value) -> Catalog {
    let mut catalog = Catalog::default();
    add_service(&mut catalog, "web", spec, json!({}));
    catalog
}

/// Each endpoint is the last octet of its address, its node and its conditions.
fn set_slice(
    catalog: &mut Catalog,
    service: &str,
    protocol: &str,
    endpoints: &[(u8, &str, Value)],
    now: Option<Moment>,
) {
    let endpoints = endpoints.iter().map(|(octet, node, conditions)| {
        json!({"addresses": [format!("10.0.0.{octet}")], "nodeName": node, "conditions": conditions})
    });
    let slice: EndpointSlice = from_value(json!({
        "metadata": {"name": protocol, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 8080, "protocol": protocol}],
        "endpoints": Vec::from_iter(endpoints),
    }))
    .unwrap();
    let (service, name, slice) = slice.into_slice().unwrap();
    catalog.set_slice(service, name, Some(slice), now);
}

fn port_at(catalog: &Catalog, destination: &str) -> Option<ServicePort> {
    catalog.matches(Protocol::Tcp, address(destination), &[], NOW).into_iter().next()
}

fn usable(catalog: &Catalog) -> Vec<String> {
    port_at(catalog, "192.0.2.1:30080").unwrap().usable_endpoints().map(|it| it.address.ip.to_string()).collect()
}

#[test]
fn source_ranges_limit_only_their_own_family() {
    let mut catalog = Catalog::default();
    let spec = json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "loadBalancerSourceRanges": [" 192.0.2.0/24 "]});
    let ingress = json!([{"ip": "198.51.100.1"}, {"ip": "2001:db8::1"}]);
    add_service(&mut catalog, "web", spec, json!({"loadBalancer": {"ingress": ingress}}));
    let excludes = |to, client: &str| port_at(&catalog, to).unwrap().excludes(client.parse().unwrap());
    assert!(excludes("198.51.100.1:80", "203.0.113.1"));
    assert!(!excludes("198.51.100.1:80", "192.0.2.7"));
    assert!(!excludes("[2001:db8::1]:80", "2001:db8::7"));
}

#[test]
fn an_external_address_needs_a_cluster_ip_of_its_family() {
    let external = json!(["198.51.100.1", "2001:db8::1"]);
    let single_stack = with_service(json!({"clusterIP": "10.96.0.1", "externalIPs": external}));
    assert_eq!(port_at(&single_stack, "198.51.100.1:80").unwrap().role, Role::ExternalIp);
    assert_eq!(port_at(&single_stack, "[2001:db8::1]:80"), None);
    let headless = with_service(json!({"clusterIP": "None", "externalIPs": external}));
    let alias = with_service(json!({"type": "ExternalName", "externalName": "example.org", "externalIPs": external}));
    assert_eq!([headless, alias].map(|catalog| port_at(&catalog, "198.51.100.1:80")), [None, None]);
}

#[test]
fn a_slice_counts_only_for_its_protocol_and_an_endpoint_only_once() {
    let mut catalog = with_service(json!({}));
    set_slice(&mut catalog, "web", "UDP", &[(1, "a", json!({}))], None);
    set_slice(
        &mut catalog,
        "web",
        "TCP",
        &[(2, "a", json!({"ready": false})), (2, "a", json!({})), (2, "a", json!({}))],
        None,
    );
    assert_eq!(usable(&catalog), ["10.0.0.2"]);
}

#[test]
fn a_terminating_endpoint_is_used_only_where_none_is_ready() {
    let (ready, terminating) = (json!({"ready": true}), json!({"ready": false, "terminating": true}));
    let stopped = json!({"ready": false, "serving": false, "terminating": true});
    let cases = [
        ("Cluster", [(1, "a", ready.clone()), (2, "b", terminating.clone())], vec!["10.0.0.1"]),
        ("Cluster", [(1, "a", stopped), (2, "b", terminating.clone())], vec!["10.0.0.2"]),
        ("Local", [(1, "a", ready.clone()), (2, "b", terminating.clone())], vec!["10.0.0.1", "10.0.0.2"]),
        ("Local", [(1, "a", ready), (2, "a", terminating)], vec!["10.0.0.1"]),
    ];
    for (policy, endpoints, expected) in cases {
        let mut catalog = with_service(json!({"externalTrafficPolicy": policy}));
        set_slice(&mut catalog, "web", "TCP", &endpoints, None);
        assert_eq!(usable(&catalog), expected, "{policy} {endpoints:?}");
    }
}

#[test]
fn an_endpoint_that_has_left_was_usable_until_then() {
    let (mut catalog, left_at) = (with_service(json!({})), NOW - Duration::from_secs(20));
    set_slice(&mut catalog, "web", "TCP", &[(1, "a", json!({}))], None);
    set_slice(&mut catalog, "web", "TCP", &[], Some(left_at));
    let (port, pod) = (port_at(&catalog, "192.0.2.1:30080").unwrap(), address("10.0.0.1:8080"));
    assert!(port.is_or_was_usable(pod, left_at - Duration::from_millis(1)));
    assert!(!port.is_or_was_usable(pod, left_at) && port.former_endpoint(pod).is_some());
    // Its address may be another pod's by now.
    assert_eq!(port_at(&catalog, "10.0.0.1:8080"), None);
}

#[test]
fn of_two_services_with_one_pod_the_preferred_comes_first() {
    let mut catalog = with_service(json!({}));
    add_service(&mut catalog, "web-headless", json!({"clusterIP": "None"}), json!({}));
    for service in ["web", "web-headless"] {
        set_slice(&mut catalog, service, "TCP", &[(1, "a", json!({}))], None);
    }
    for preferred in [name("web"), name("web-headless")] {
        assert_eq!(
            catalog.matches(Protocol::Tcp, address("10.0.0.1:8080"), std::slice::from_ref(&preferred), NOW)[0].name,
            preferred
        );
    }
}

#[test]
fn a_probe_may_name_its_port() {
    let container = json!({
        "name": "web",
        "ports": [{"name": "http", "containerPort": 8080}],
        "startupProbe": {"grpc": {"port": 9000}},
        "readinessProbe": {"httpGet": {"port": "http"}},
        "livenessProbe": {"exec": {"command": ["true"]}},
    });
    let pod = from_value(json!({"metadata": {"name": "web"}, "spec": {"containers": [container]}})).unwrap();
    assert_eq!(convert::pod(&pod).probed_ports, [9000, 8080]);
}
