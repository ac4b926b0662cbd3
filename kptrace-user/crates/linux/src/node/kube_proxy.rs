//! Whether kube-proxy runs on this node, and what it says of itself.

use std::{
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use model::{facts::node::KubeProxyHealth, net::Address};

use super::{namespaces, processes, sockets};
use crate::netlink::Socket;

pub const NAME: &str = "kube-proxy";
pub const HEALTH_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;
const TIMEOUT: Duration = Duration::from_millis(300);

pub fn health(socket: &mut Socket) -> KubeProxyHealth {
    let own = namespaces::at(namespaces::OWN).ok();
    let process = processes::ids()
        .filter_map(processes::describe)
        .find(|process| process.process == NAME && namespaces::at(format!("/proc/{}/ns/net", process.pid)).ok() == own);
    let status = process.as_ref().and_then(|process| fs::read_to_string(format!("/proc/{}/status", process.pid)).ok());
    let is_stopped = status.is_some_and(|status| status.contains("\nState:\tT"));
    let listeners = sockets::listeners(socket).unwrap_or_default();
    // A request to a closed port would be an attempt of its own, whose diagnosis would ask again.
    let ask = |port, path| {
        let is_open = listeners.iter().any(|listener| listener.takes(Address { ip: Ipv4Addr::LOCALHOST.into(), port }));
        (is_open && !is_stopped).then(|| get(port, path))?
    };
    KubeProxyHealth {
        status: ask(HEALTH_PORT, "/healthz").map(|(status, _)| status),
        mode: ask(METRICS_PORT, "/proxyMode")
            .filter(|(status, mode)| *status == 200 && mode.len() < 16)
            .map(|(_, mode)| mode),
        process,
        is_stopped,
    }
}

fn get(port: u16, path: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), TIMEOUT).ok()?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    let mut response = String::new();
    stream.take(4096).read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.trim().into()))
}
