//! The attempts of each endpoint. Pods come and go, so these series are fewer and go sooner than a Service's.

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use model::{
    facts::ObjectName,
    net::Address,
    report::{Outcome, Report},
};
use prometheus_client::metrics::{counter::Counter, family::Family};
use smol_str::SmolStr;

use super::{Labels, OTHERS, SWEEP_INTERVAL, Subject, label};

pub const MAX_ENDPOINTS: usize = 1000;
pub const STALE: SignedDuration = SignedDuration::from_mins(15);
const RESULTS: [&str; 2] = ["worked", "failed"];

/// `None` stands for all that there was no room for.
type Endpoint = Option<(ObjectName, Address, Option<SmolStr>)>;

#[derive(Default)]
pub struct Endpoints {
    pub family: Family<Labels, Counter>,
    /// A counter for each of [`RESULTS`], and the time of the last attempt.
    series: HashMap<Endpoint, ([Counter; 2], Timestamp)>,
    last_sweep: Timestamp,
}

impl Endpoints {
    pub fn count(&mut self, report: &Report) {
        // A SYN that comes straight to a pod has not been translated.
        let address = report.dnat.or(report.pod.as_ref().map(|_| report.destination));
        let Some((service, address)) =
            report.service.as_ref().zip(address).filter(|_| report.outcome != Outcome::Unknown)
        else {
            return;
        };
        if self.last_sweep.duration_until(report.time).abs() >= SWEEP_INTERVAL {
            self.sweep(report.time);
        }
        let endpoint = Some((service.name.clone(), address, report.pod.as_ref().map(|pod| pod.name.name.clone())));
        let has_room = self.series.len() < MAX_ENDPOINTS || self.series.contains_key(&endpoint);
        let new =
            |endpoint: &_| (RESULTS.map(|it| self.family.get_or_create_owned(&labels(endpoint, it))), report.time);
        let (counters, last) = self.series.entry(endpoint.filter(|_| has_room)).or_insert_with_key(new);
        counters[usize::from(report.cause.is_some())].inc();
        *last = report.time.max(*last);
    }

    fn sweep(&mut self, now: Timestamp) {
        self.last_sweep = now;
        for (endpoint, _) in self.series.extract_if(|_, (_, last)| last.duration_until(now) >= STALE) {
            RESULTS.iter().for_each(|result| _ = self.family.remove(&labels(&endpoint, result)));
        }
    }
}

fn labels(endpoint: &Endpoint, result: &str) -> Labels {
    let (subject, address, pod) = match endpoint {
        Some((service, address, pod)) => (Subject::Service(service.clone()), address.to_string(), pod.as_deref()),
        None => (Subject::Others, OTHERS.into(), Some(OTHERS)),
    };
    let own = [("address", address), ("endpoint_pod", label(pod.unwrap_or_default())), ("result", result.into())];
    subject.labels().into_iter().chain(own).collect()
}
