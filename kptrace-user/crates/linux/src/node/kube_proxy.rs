//! Whether kube-proxy runs on this node, and what it says of itself.

use std::{
    collections::HashMap,
    fs,
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use model::{
    facts::kube_proxy::{Distribution, KubeProxyHealth},
    net::Address,
};
use serde_json::Value;

use super::{namespaces, processes, sockets};
use crate::{netlink::Socket, rulebook::tools};

pub const NAME: &str = "kube-proxy";
pub const HEALTH_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;
const MAX_PAGE: u64 = 1 << 20;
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
    let page = |path| ask(METRICS_PORT, path).filter(|(status, _)| *status == 200).map(|(_, body)| body);
    let (mode, metrics) = (page("/proxyMode").filter(|mode| mode.len() < 16), page("/metrics").unwrap_or_default());
    let from_flag = || {
        let flag =
            if mode.as_deref() == Some("ipvs") { "--ipvs-min-sync-period" } else { "--iptables-min-sync-period" };
        duration(&processes::flag(process.as_ref()?.pid, flag)?)
    };
    KubeProxyHealth {
        status: ask(HEALTH_PORT, "/healthz").map(|(status, _)| status),
        min_sync_period: page("/configz")
            .and_then(|config| min_sync_period(&config, mode.as_deref()?))
            .or_else(from_flag),
        sync_duration: sync_duration(&metrics),
        idle_since: idle_since(&metrics).map(|date| host::clock().moment_of(date)),
        distribution: distribution(process.is_some()),
        mode,
        process,
        is_stopped,
    }
}

/// By its main process. Where that cannot be seen, by its files, which may outlast it.
pub fn distribution(has_own_process: bool) -> Option<Distribution> {
    let has = |path: &str| tools::roots().iter().any(|root| root.join(path).exists());
    let k3s = || if has("var/lib/rancher/k3s/server/token") { Distribution::K3sServer } else { Distribution::K3sAgent };
    let by_process = processes::ids().filter_map(processes::describe).find_map(|it| match it.process.as_str() {
        "rke2" => Some(Distribution::Rke2),
        _ if has_own_process => None,
        "k3s-server" => Some(Distribution::K3sServer),
        "k3s-agent" => Some(Distribution::K3sAgent),
        "k3s" => Some(k3s()),
        "kubelite" => Some(Distribution::MicroK8s),
        _ => None,
    });
    by_process.or_else(|| match has_own_process {
        _ if has("var/lib/rancher/rke2/agent/pod-manifests/kube-proxy.yaml") => Some(Distribution::Rke2),
        false if has("var/lib/rancher/k3s/data/current") => Some(k3s()),
        false if has("var/snap/microk8s/current") => Some(Distribution::MicroK8s),
        _ => None,
    })
}

/// `/configz` shows the settings in force, whether they came from flags or from a file.
fn min_sync_period(config: &str, mode: &str) -> Option<Duration> {
    // Some releases print their internal type, whose fields start in capitals and stand outside the mode's section.
    let config: Value = serde_json::from_str(&config.to_lowercase()).ok()?;
    let settings = &config["kubeproxy.config.k8s.io"];
    duration(settings[mode]["minsyncperiod"].as_str().or(settings["minsyncperiod"].as_str())?)
}

/// As Go writes it: `10s`, `1m30s`.
fn duration(text: &str) -> Option<Duration> {
    text.parse::<SignedDuration>().ok()?.try_into().ok()
}

/// Each series of a metric about syncs, by its labels. From 1.33 there is one for each IP family.
fn series<'a>(metrics: &'a str, name: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
    metrics.lines().filter_map(move |line| {
        let (labels, value) = line.strip_prefix("kubeproxy_sync_proxy_rules_")?.strip_prefix(name)?.rsplit_once(' ')?;
        Some((labels, value.parse().ok()?)).filter(|_| labels.is_empty() || labels.starts_with('{'))
    })
}

fn sync_duration(metrics: &str) -> Option<Duration> {
    let totals = series(metrics, "duration_seconds_sum").zip(series(metrics, "duration_seconds_count"));
    totals.filter_map(|((_, seconds), (_, count))| Duration::try_from_secs_f64(seconds / count).ok()).max()
}

fn idle_since(metrics: &str) -> Option<Timestamp> {
    let synced: HashMap<_, _> = series(metrics, "last_timestamp_seconds").collect();
    let queued: Vec<_> = series(metrics, "last_queued_timestamp_seconds").collect();
    let mut pending = series(metrics, "service_changes_pending").chain(series(metrics, "endpoint_changes_pending"));
    let is_done = |(labels, queued): &(&str, f64)| synced.get(labels).is_some_and(|synced| synced >= queued);
    if queued.is_empty() || !queued.iter().all(is_done) || pending.any(|(_, count)| count > 0.0) {
        return None;
    }
    let last = synced.into_values().max_by(f64::total_cmp)?;
    Timestamp::from_duration(SignedDuration::try_from_secs_f64(last).ok()?).ok()
}

fn get(port: u16, path: &str) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), TIMEOUT).ok()?;
    stream.set_read_timeout(Some(TIMEOUT)).ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    let mut response = String::new();
    stream.take(MAX_PAGE).read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.trim().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_is_that_of_the_mode_in_use() {
        let by_mode =
            r#"{"kubeproxy.config.k8s.io":{"iptables":{"minSyncPeriod":"1m30s"},"ipvs":{"minSyncPeriod":"0s"}}}"#;
        let internal = r#"{"kubeproxy.config.k8s.io":{"IPTables":{},"MinSyncPeriod":"500ms"}}"#;
        assert_eq!(min_sync_period(by_mode, "iptables"), Some(Duration::from_secs(90)));
        assert_eq!(min_sync_period(by_mode, "ipvs"), Some(Duration::ZERO));
        assert_eq!(min_sync_period(internal, "iptables"), Some(Duration::from_millis(500)));
        assert_eq!(min_sync_period("404 page not found", "iptables"), None);
    }

    #[test]
    fn it_is_idle_only_with_nothing_queued_in_any_family() {
        let metrics = |queued_v4: u32, pending: u32| {
            [
                format!("last_queued_timestamp_seconds{{ip_family=\"IPv4\"}} {queued_v4}"),
                "last_queued_timestamp_seconds{ip_family=\"IPv6\"} 1e+02".into(),
                "last_timestamp_seconds{ip_family=\"IPv4\"} 2e+02".into(),
                "last_timestamp_seconds{ip_family=\"IPv6\"} 101".into(),
                format!("endpoint_changes_pending {pending}"),
            ]
            .map(|line| format!("kubeproxy_sync_proxy_rules_{line}\n"))
            .concat()
        };
        assert_eq!(idle_since(&metrics(199, 0)), Timestamp::from_second(200).ok());
        assert_eq!([metrics(201, 0), metrics(199, 1), String::new()].map(|it| idle_since(&it)), [None; 3]);
    }
}
