//! The ways through the traced node that the benchmark's traffic takes.
//!
//! Tracepoints fire in every namespace. So where a route has an outside client, a switch or another
//! node, kptrace also pays for devices that would be other machines'.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::Result;
use kptrace_lab::{
    Lab,
    cluster::objects::Pod,
    host::Host,
    network::plan::{Node, POD_PORT},
};

use crate::bench::tools::{Echo, forget_closed_connections};

pub struct Route {
    pub name: &'static str,
    pub client: Host,
    pub echo: Echo,
}

impl Route {
    pub fn all(lab: &mut Lab) -> Result<Vec<Self>> {
        let near = Echo::add(lab)?;
        let far = Echo::add_on(lab, Node::Master2)?;
        let (name, app) = ("caller".into(), "caller".into());
        lab.apply_pod(Pod { name, app, node: Node::Master1, serves: false, ..Pod::default() })?;
        let (caller, outside) = (lab.network.host("caller")?.clone(), lab.client().clone());
        let ((left, _), (right, address)) = (routed_pod(lab, 1)?, routed_pod(lab, 2)?);
        let listener = right.in_network(|| Ok(TcpListener::bind((address, POD_PORT))?))?;
        let routed = Echo { listener, address: (address, POD_PORT).into() };
        lab.network.hosts().try_for_each(forget_closed_connections)?;
        Ok(vec![
            Self { name: "Pod to pod, routed", client: left, echo: routed },
            Self { name: "Pod to NodePort, bridged", client: caller, echo: near.try_clone()? },
            Self { name: "Outside to NodePort", client: outside.clone(), echo: near },
            Self { name: "Outside to NodePort, over VXLAN", client: outside, echo: far },
        ])
    }
}

/// A pod with a link of its own to master1 and no bridge, as Calico wires them.
fn routed_pod(lab: &mut Lab, number: u8) -> Result<(Host, Ipv4Addr)> {
    let [gateway, address] = [1, 2].map(|host| Ipv4Addr::new(10, 32, 200 + number, host));
    let pod = lab.network.add_guest(&format!("routed{number}"), Node::Master1)?;
    lab.master1().ip(&format!(
        "link add routed{number} type veth peer name eth0 netns {}
         address add {gateway}/30 dev routed{number}
         link set routed{number} up",
        pod.pid()
    ))?;
    pod.ip(&format!("address add {address}/30 dev eth0\nlink set eth0 up\nroute add default via {gateway}"))?;
    lab.master1().sh(&format!("iptables -A FORWARD -i routed{number} -j ACCEPT"))?;
    Ok((pod, address))
}
