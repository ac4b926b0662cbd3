//! Chooses among a replay's records, with nothing but what their reports say.

#[cfg(test)]
mod tests;
mod when;

use std::{collections::HashSet, net::IpAddr, ops::RangeInclusive};

use anyhow::{Result, bail};
use ipnet::IpNet;
use jiff::Timestamp;
use kubernetes::lookup::Workload;
use model::{
    facts::ObjectName,
    net::Protocol,
    report::{CauseCode, Pod, Record, Report, StatusEvent},
    text,
};
use output::{Narrowing, story::date};
use smol_str::SmolStr;

use crate::names::{Kind, Name, Named};

pub use when::When;

/// As `watch` selects: by any of the ports and Services, narrowed by each of the rest.
pub struct Selection {
    pub protocol: Option<Protocol>,
    pub ports: Vec<RangeInclusive<u16>>,
    pub named: Named,
    pub from: Vec<IpNet>,
    pub not_from: Vec<IpNet>,
    pub to: Vec<IpNet>,
    pub causes: Vec<CauseCode>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

pub struct Filter {
    selection: Selection,
    /// The open attempts that have passed. Their later records must too.
    open: HashSet<SmolStr>,
    pub has_passed_any: bool,
    /// Whether counts were left out, since they do not say who their clients were.
    pub has_skipped_counts: bool,
}

impl Filter {
    /// `None` if it selects everything.
    pub fn new(selection: Selection) -> Result<Option<Self>> {
        if selection.named.labels.is_some() {
            bail!("a recording does not have the pods' labels; select by --from-pod, --to-pod or --service");
        }
        if let Some((since, until)) = selection.since.zip(selection.until).filter(|(since, until)| since > until) {
            bail!("--since {} is after --until {}", date(since), date(until));
        }
        let filter = Self { selection, open: HashSet::new(), has_passed_any: false, has_skipped_counts: false };
        Ok(Some(filter).filter(|filter| !filter.narrowing().words.is_empty()))
    }

    pub fn passes(&mut self, record: &Record) -> bool {
        let selection = &self.selection;
        let passes = match record {
            Record::Attempt(report) if self.open.contains(&report.id) => true,
            Record::Attempt(report) => {
                // A flow, or a connection that fails late, may have begun long before.
                let last = report.path.last().map_or(report.time, |step| step.time);
                (selection.is_within(report.time) || selection.is_within(last))
                    && selection.has(report)
                    && selection.has_client(report)
                    && self.open.insert(report.id.clone())
            }
            Record::Closed(report) => self.open.remove(&report.id),
            Record::Repeats(repeats) => {
                let is_wanted = selection.is_within(repeats.time) && selection.has(&repeats.example);
                self.has_skipped_counts |= is_wanted && selection.is_by_client();
                is_wanted && !selection.is_by_client()
            }
            Record::Status(status) => {
                return !matches!(status.event, StatusEvent::Lost { .. } | StatusEvent::Silence { .. })
                    || selection.is_within(status.time);
            }
        };
        self.has_passed_any |= passes;
        passes
    }

    pub fn narrowing(&self) -> Narrowing {
        fn listed(label: &str, items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
            let items: Vec<_> = items.into_iter().collect();
            (!items.is_empty()).then(|| format!("{label} {}", text::list(items)))
        }
        let Selection { protocol, ports, named, from, not_from, to, causes, since, until } = &self.selection;
        let range = |it: &RangeInclusive<u16>| match it.start() == it.end() {
            true => it.start().to_string(),
            false => format!("{}-{}", it.start(), it.end()),
        };
        let words = [
            listed("protocol", protocol.map(Protocol::name)),
            listed("port", ports.iter().map(range)),
            listed("Service", &named.services),
            listed("namespace", &named.namespace),
            listed("from pod", &named.from_pods),
            listed("to pod", &named.to_pods),
            listed("from", from),
            listed("not from", not_from),
            listed("to", to),
            listed("cause", causes),
            listed("since", since.map(date)),
            listed("until", until.map(date)),
        ];
        Narrowing { words: words.into_iter().flatten().collect(), since: *since, until: *until }
    }
}

impl Selection {
    fn is_within(&self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time <= until)
    }

    fn has(&self, report: &Report) -> bool {
        let Named { namespace, services, from_pods, to_pods, .. } = &self.named;
        let service = report.service.as_ref().map(|service| &service.name);
        let whole_namespace = namespace.as_ref().filter(|_| services.len() + from_pods.len() + to_pods.len() == 0);
        let is_named = |own: &ObjectName| {
            whole_namespace == Some(&own.namespace)
                || services.iter().any(|name| name.name == own.name && self.is_in_namespace(name, own))
        };
        let has_any_destination = self.ports.is_empty() && services.is_empty() && whole_namespace.is_none();
        let has_port = self.ports.iter().any(|ports| ports.contains(&report.destination.port));
        (has_any_destination || has_port || service.is_some_and(is_named))
            && self.protocol.is_none_or(|protocol| protocol == report.protocol)
            && (self.to.is_empty() || contains(&self.to, report.destination.ip))
            && self.has_pod(to_pods, report.pod.as_ref())
            && (self.causes.is_empty() || report.cause.as_ref().is_some_and(|it| self.causes.contains(&it.code)))
    }

    fn is_by_client(&self) -> bool {
        self.from.len() + self.not_from.len() + self.named.from_pods.len() > 0
    }

    fn has_client(&self, report: &Report) -> bool {
        (self.from.is_empty() || contains(&self.from, report.client.ip))
            && !contains(&self.not_from, report.client.ip)
            && self.has_pod(&self.named.from_pods, report.client_pod.as_ref())
    }

    fn has_pod(&self, names: &[Name], pod: Option<&Pod>) -> bool {
        let is_it = |name: &Name, pod: &Pod| self.is_in_namespace(name, &pod.name) && is_pod_of(name, &pod.name.name);
        names.is_empty() || pod.is_some_and(|pod| names.iter().any(|name| is_it(name, pod)))
    }

    /// A replay has no context, so a bare name is in any namespace.
    fn is_in_namespace(&self, name: &Name, object: &ObjectName) -> bool {
        name.namespace.as_ref().or(self.named.namespace.as_ref()).is_none_or(|wanted| *wanted == object.namespace)
            || name.literally().as_ref() == Some(object)
    }
}

fn contains(networks: &[IpNet], ip: IpAddr) -> bool {
    networks.iter().any(|network| network.contains(&ip))
}

/// A workload's pods are known by the names that its controller gives them.
fn is_pod_of(name: &Name, pod: &str) -> bool {
    /// Kubernetes makes its suffixes and hashes of these alone.
    const GENERATED: &str = "bcdfghjklmnpqrstvwxz2456789";
    let Some(Kind::Workload(workload)) = name.kind else { return name.name == pod };
    let Some(rest) = pod.strip_prefix(&*name.name).and_then(|rest| rest.strip_prefix('-')) else { return false };
    let is_generated = |word: &str| word.chars().all(|next| GENERATED.contains(next));
    let is_suffix = |word: &str| word.len() == 5 && is_generated(word);
    let is_index = |word: &str| word.parse::<u32>().is_ok();
    match (workload, rest.split_once('-')) {
        (Workload::Deployment, Some((hash, suffix))) => is_generated(hash) && is_suffix(suffix),
        (Workload::Job, Some((index, suffix))) => is_index(index) && is_suffix(suffix),
        (Workload::StatefulSet, None) => is_index(rest),
        (Workload::DaemonSet | Workload::ReplicaSet | Workload::Job, None) => is_suffix(rest),
        _ => false,
    }
}
