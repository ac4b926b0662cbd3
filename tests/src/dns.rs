//! The lab's DNS: a pod behind the UDP Service `kube-system/kube-dns`.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use anyhow::Result;
use serde::Deserialize;

use crate::{
    Lab, cache,
    cluster::objects::{Pod, Service},
    host::{self, Host, Process},
    network::plan::Node,
    server::Server,
    udp::Behaviour,
    wait,
};

pub const POD: &str = "dns";
pub const SERVICE: &str = "kube-system/kube-dns";
pub const CLUSTER_IP: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 53)), 53);
pub const NODE_PORT: u16 = 30053;

/// It knows the dashboard's Service, has an upstream server that is gone for `broken.test`, and refuses other names.
const COREFILE: &str = "cluster.local:53 {
    hosts {
        10.96.0.10 kubernetes-dashboard.kube-system.svc.cluster.local kubernetes.default.svc.cluster.local
    }
}
broken.test:53 {
    forward . 127.0.0.1:9
}
";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dns {
    pub name: String,
    pub node: Node,
    /// With another port than 53, it is a Service that is not DNS.
    pub port: u16,
    pub server: DnsServer,
    pub ready: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DnsServer {
    Coredns,
    None,
    #[serde(untagged)]
    Lab(Behaviour),
}

impl Default for Dns {
    fn default() -> Self {
        Self {
            name: POD.into(),
            node: Node::Master2,
            port: 53,
            server: DnsServer::Lab(Behaviour::Answers),
            ready: true,
        }
    }
}

impl Dns {
    /// Makes or changes the pod, and the Service. A pod that exists keeps its server.
    pub fn apply(&self, lab: &mut Lab) -> Result<()> {
        let Self { name, node, port, server, ready } = self.clone();
        let is_new = lab.network.host(&name).is_err();
        lab.apply_pod(Pod { name: name.clone(), app: POD.into(), node, ready, serves: false, ..Pod::default() })?;
        let host = lab.network.host(&name)?.clone();
        match server {
            DnsServer::Coredns if is_new => lab.keep(coredns(&host)?),
            DnsServer::Lab(udp) if is_new => {
                lab.serve(&host, &Server { udp: Some(udp), ..Server::on_port(&name, port) })?
            }
            _ => {}
        }
        lab.apply_service(Service {
            name: "kube-dns".into(),
            app: POD.into(),
            protocol: "UDP".into(),
            port,
            target_port: port,
            node_port: NODE_PORT,
            cluster_ip: 53,
            ..Service::default()
        })
    }
}

fn coredns(host: &Host) -> Result<Process> {
    fs::write(host.file("Corefile"), COREFILE)?;
    let process = host.spawn(
        host::command(cache::coredns()?.join("bin/coredns"))?.args(["-conf", &format!("{}/Corefile", host::FILES)]),
    )?;
    wait::until("CoreDNS to listen", || Ok(process.stdout_text().contains("CoreDNS-").then_some(())))?;
    Ok(process)
}
