//! Nodes, Pods, Services and EndpointSlices, as kubelets and controllers would write them.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::network::plan::{Addresses, DASHBOARD, NODE_PORT, Node, POD_PORT};

/// A pod. What a scenario leaves out is as for the dashboard's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pod {
    pub name: String,
    pub namespace: String,
    pub node: Node,
    /// The value of the label `app`, by which Services select.
    pub app: String,
    pub ready: bool,
    /// Whether it runs a server on its port.
    pub serves: bool,
    /// Whether it declares a readiness probe of that port. No kubelet runs it.
    pub probed: bool,
    /// Whether its EndpointSlice lists it as terminating, and as still serving.
    pub terminating: bool,
}

impl Default for Pod {
    fn default() -> Self {
        Self {
            name: DASHBOARD.into(),
            namespace: "kube-system".into(),
            node: Node::Master2,
            app: DASHBOARD.into(),
            ready: true,
            serves: true,
            probed: false,
            terminating: false,
        }
    }
}

impl Pod {
    pub fn object(&self, addresses: Addresses) -> Value {
        let probe = self.probed.then(|| json!({"tcpSocket": {"port": POD_PORT}}));
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self.name, "namespace": self.namespace, "labels": {"app": self.app}},
            "spec": {
                "nodeName": self.node.to_string(),
                "terminationGracePeriodSeconds": 0,
                "containers": [{"name": "server", "image": "lab", "ports": [{"containerPort": POD_PORT}], "readinessProbe": probe}],
            },
            "status": {
                "phase": "Running",
                "conditions": [{"type": "Ready", "status": if self.ready { "True" } else { "False" }}],
                "hostIP": self.node.addresses().v4,
                "podIP": addresses.v4,
                "podIPs": addresses.both().map(|ip| json!({"ip": ip})),
            },
        })
    }
}

/// A Service with one port. What a scenario leaves out is as for the dashboard's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    pub name: String,
    pub namespace: String,
    /// Selects the pods of its namespace that have this `app`.
    pub app: String,
    pub port_name: String,
    pub protocol: String,
    pub app_protocol: Option<String>,
    pub port: u16,
    pub target_port: u16,
    /// Zero makes a ClusterIP Service.
    pub node_port: u16,
    /// The last octet of the ClusterIP, in 10.96.0.0/24. Zero makes a headless Service.
    pub cluster_ip: u8,
    pub ipv6: bool,
    /// Sets `externalTrafficPolicy: Local`.
    pub local: bool,
    /// Sets `internalTrafficPolicy: Local`.
    pub internal_local: bool,
    /// Leaves it to another proxy than kube-proxy.
    pub proxy_name: Option<String>,
    /// Makes a LoadBalancer Service with this address.
    pub load_balancer: Option<IpAddr>,
    pub source_ranges: Vec<String>,
}

impl Default for Service {
    fn default() -> Self {
        Self {
            name: "kubernetes-dashboard".into(),
            namespace: "kube-system".into(),
            app: DASHBOARD.into(),
            port_name: String::new(),
            protocol: "TCP".into(),
            app_protocol: None,
            port: 443,
            target_port: POD_PORT,
            node_port: NODE_PORT,
            cluster_ip: 10,
            ipv6: true,
            local: false,
            internal_local: false,
            proxy_name: None,
            load_balancer: None,
            source_ranges: Vec::new(),
        }
    }
}

impl Service {
    pub fn object(&self) -> Value {
        let mut cluster_ips = vec![format!("10.96.0.{}", self.cluster_ip)];
        cluster_ips.extend(self.ipv6.then(|| format!("fd00:96::{}", self.cluster_ip)));
        if self.cluster_ip == 0 {
            cluster_ips = vec!["None".into()];
        }
        let mut object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": self.name, "namespace": self.namespace},
            "spec": {
                "selector": {"app": self.app},
                "ipFamilyPolicy": if self.ipv6 { "RequireDualStack" } else { "SingleStack" },
                "clusterIP": cluster_ips[0],
                "clusterIPs": cluster_ips,
                "internalTrafficPolicy": if self.internal_local { "Local" } else { "Cluster" },
                "ports": [{"name": self.port_name, "protocol": self.protocol, "appProtocol": self.app_protocol, "port": self.port, "targetPort": self.target_port}],
            },
        });
        if let Some(name) = &self.proxy_name {
            object["metadata"]["labels"] = json!({"service.kubernetes.io/service-proxy-name": name});
        }
        if self.node_port != 0 {
            let spec = &mut object["spec"];
            spec["type"] = "NodePort".into();
            spec["ports"][0]["nodePort"] = self.node_port.into();
            spec["externalTrafficPolicy"] = if self.local { "Local" } else { "Cluster" }.into();
        }
        if let Some(ip) = self.load_balancer {
            object["spec"]["type"] = "LoadBalancer".into();
            object["spec"]["loadBalancerSourceRanges"] = json!(self.source_ranges);
            object["status"] = json!({"loadBalancer": {"ingress": [{"ip": ip}]}});
        }
        object
    }

    /// One EndpointSlice for each of the Service's families, listing those `pods` that it selects.
    pub fn slices(&self, pods: &[(Pod, Addresses)]) -> Vec<Value> {
        let families = ["IPv4", "IPv6"].into_iter().take(if self.ipv6 { 2 } else { 1 });
        let slice = |(index, family): (usize, &str)| {
            let endpoints: Vec<_> = pods
                .iter()
                .filter(|(pod, _)| pod.app == self.app && pod.namespace == self.namespace)
                .map(|(pod, addresses)| endpoint(pod, addresses.both()[index]))
                .collect();
            json!({
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{}-{}", self.name, family.to_lowercase()),
                    "namespace": self.namespace,
                    "labels": {"kubernetes.io/service-name": self.name},
                },
                "addressType": family,
                "ports": [{"name": self.port_name, "port": self.target_port, "protocol": self.protocol}],
                "endpoints": endpoints,
            })
        };
        families.enumerate().map(slice).collect()
    }
}

fn endpoint(pod: &Pod, ip: IpAddr) -> Value {
    json!({
        "addresses": [ip],
        "conditions": {"ready": pod.ready && !pod.terminating, "serving": pod.ready, "terminating": pod.terminating},
        "nodeName": pod.node.to_string(),
        "targetRef": {"kind": "Pod", "namespace": pod.namespace, "name": pod.name},
    })
}

pub fn node(node: Node) -> Value {
    let addresses = node.addresses().both().map(|ip| json!({"type": "InternalIP", "address": ip}));
    let Addresses { v4, v6 } = node.pod_subnet(0);
    let subnets = [format!("{v4}/24"), format!("{v6}/64")];
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.to_string()},
        "spec": {"podCIDR": subnets[0], "podCIDRs": subnets},
        "status": {"addresses": addresses},
    })
}
