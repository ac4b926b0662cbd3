//! Prometheus metrics. They are counted before the output's filter and queue, so they miss nothing.

mod endpoints;
mod server;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use anyhow::Result;
use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use model::{
    dns::ResponseCode,
    facts::ObjectName,
    report::{CauseCode, Loss, Outcome, Record, Report, StatusEvent},
    text::printable,
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram, info::Info},
    registry::{Registry, Unit},
};

use self::endpoints::Endpoints;
use crate::counted::Counted;

/// Past this many Services the others share one label, so that series stay bounded.
const MAX_SERVICES: usize = 500;
/// No Kubernetes object can have this name.
const OTHERS: &str = "_other";
/// A Service that has had no attempt for this long gives up its place, if another needs one.
const STALE: SignedDuration = SignedDuration::from_hours(1);
const SWEEP_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
const MAX_LABEL: usize = 63;
/// From a pod on the node to one across a slow link.
const SECONDS: [f64; 10] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0];

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    attempts: Family<Labels, Counter>,
    handshakes: Family<Labels, Histogram>,
    late_failures: Family<Labels, Counter>,
    flows: Family<Labels, Counter>,
    dns_responses: Family<Labels, Counter>,
    dns_seconds: Family<Labels, Histogram>,
    endpoints: Endpoints,
    counted: Counted,
    lost: Family<[(&'static str, &'static str); 1], Counter>,
    api_lost: Gauge,
    services: HashMap<Subject, Series>,
    last_sweep: Timestamp,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Subject {
    NoService,
    Service(ObjectName),
    Others,
}

/// One Service's metrics, held so that counting takes no lock that a scrape could hold for long.
#[derive(Default)]
struct Series {
    labels: Labels,
    attempts: HashMap<(Outcome, Option<CauseCode>), Counter>,
    handshakes: Option<Histogram>,
    late_failures: HashMap<CauseCode, Counter>,
    flows: HashMap<(Outcome, Option<CauseCode>), Counter>,
    dns_responses: HashMap<ResponseCode, Counter>,
    dns_seconds: Option<Histogram>,
    last_attempt: Timestamp,
}

impl Metrics {
    /// Listens until the process ends.
    pub fn serve(address: SocketAddr) -> Result<Self> {
        let (metrics, registry) = Self::new();
        let address = server::start(address, registry)?;
        log::info!("metrics are at http://{address}/metrics");
        Ok(metrics)
    }

    fn new() -> (Self, Registry) {
        let metrics = Self {
            attempts: Family::default(),
            handshakes: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            late_failures: Family::default(),
            flows: Family::default(),
            dns_responses: Family::default(),
            dns_seconds: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            endpoints: Endpoints::default(),
            counted: Counted::default(),
            lost: Family::default(),
            api_lost: Gauge::default(),
            services: HashMap::default(),
            last_sweep: Timestamp::UNIX_EPOCH,
        };
        let mut registry = Registry::with_prefix("kptrace");
        registry.register("build", "The running release", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
        let started = Family::<Labels, Gauge>::default();
        started.get_or_create(&vec![("node", label(&host::name()))]).set(Timestamp::now().as_second());
        registry.register_with_unit("start_time", "When counting began", Unit::Seconds, started);
        registry.register("attempts", "Connection attempts, counted when they close", metrics.attempts.clone());
        let help = "Attempts and UDP flows by the endpoint that they went to";
        registry.register("endpoint_attempts", help, metrics.endpoints.family.clone());
        let help = "From a SYN's arrival until its SYN-ACK left";
        registry.register_with_unit("handshake", help, Unit::Seconds, metrics.handshakes.clone());
        let help = "TCP connections that failed after their handshake";
        registry.register("established_failures", help, metrics.late_failures.clone());
        registry.register(
            "udp_flows",
            "UDP flows, counted when they fail or else when they close",
            metrics.flows.clone(),
        );
        registry.register(
            "dns_responses",
            "Those flows that had a DNS response, by its code",
            metrics.dns_responses.clone(),
        );
        let help = "From a DNS query's arrival until its response left";
        registry.register_with_unit("dns_response", help, Unit::Seconds, metrics.dns_seconds.clone());
        registry.register(
            "lost",
            "SYNs, kernel events, rule traces and output records lost, and tracepoints skipped",
            metrics.lost.clone(),
        );
        registry.register("api_lost", "1 while the API server cannot be used", metrics.api_lost.clone());
        (metrics, registry)
    }

    pub fn count(&mut self, record: &Record) {
        if let Some(report) = self.counted.take(record) {
            self.count_attempt(&report);
        }
        match record {
            Record::Attempt(_) | Record::Closed(_) | Record::Repeats(_) => {}
            Record::Status(status) => match &status.event {
                // A counter that starts at zero lets `increase` see the first loss.
                StatusEvent::Start(_) => self.count_losses(Loss::default()),
                StatusEvent::Lost { lost } => self.count_losses(*lost),
                StatusEvent::ApiLost { .. } => _ = self.api_lost.set(1),
                StatusEvent::ApiBack => _ = self.api_lost.set(0),
                _ => {}
            },
        }
    }

    fn count_losses(
        &self,
        Loss { syns, events, rule_traces, records, skipped_tracepoints, closed_early, connections }: Loss,
    ) {
        let kinds = [
            ("syns", syns),
            ("events", events),
            ("rule_traces", rule_traces),
            ("records", records),
            ("skipped_tracepoints", skipped_tracepoints),
            ("closed_early", closed_early),
            ("connections", connections),
        ];
        for (kind, count) in kinds {
            self.lost.get_or_create(&[("kind", kind)]).inc_by(count);
        }
    }

    fn count_attempt(&mut self, report: &Report) {
        let subject = self.subject(report);
        let series = self
            .services
            .entry(subject)
            .or_insert_with_key(|subject| Series { labels: subject.labels(), ..Series::default() });
        series.last_attempt = series.last_attempt.max(report.time);
        if let Some(cause) = report.late_cause() {
            let new_counter = || self.late_failures.get_or_create_owned(&with_cause(&series.labels, cause.code));
            series.late_failures.entry(cause.code).or_insert_with(new_counter).inc();
            return;
        }
        self.endpoints.count(report);
        let result = (report.outcome, report.cause.as_ref().map(|cause| cause.code));
        let (family, counters) = match report.udp {
            Some(_) => (&self.flows, &mut series.flows),
            None => (&self.attempts, &mut series.attempts),
        };
        counters
            .entry(result)
            .or_insert_with(|| family.get_or_create_owned(&with_result(&series.labels, result)))
            .inc();
        let (family, histogram) = match report.udp.map(|udp| udp.dns_response) {
            None => (&self.handshakes, &mut series.handshakes),
            Some(None) => return,
            Some(Some(code)) => {
                let new_counter = || self.dns_responses.get_or_create_owned(&with_code(&series.labels, code));
                series.dns_responses.entry(code).or_insert_with(new_counter).inc();
                (&self.dns_seconds, &mut series.dns_seconds)
            }
        };
        let histogram = histogram.get_or_insert_with(|| family.get_or_create_owned(&series.labels));
        if let Some(microseconds) = report.reply_microseconds.filter(|_| report.outcome == Outcome::Answered) {
            histogram.observe(microseconds as f64 / 1e6);
        }
    }

    fn subject(&mut self, report: &Report) -> Subject {
        let Some(service) = &report.service else { return Subject::NoService };
        let subject = Subject::Service(service.name.clone());
        if self.services.len() < MAX_SERVICES || self.services.contains_key(&subject) {
            return subject;
        }
        if self.last_sweep.duration_until(report.time).abs() >= SWEEP_INTERVAL {
            self.sweep(report.time);
        }
        if self.services.len() < MAX_SERVICES { subject } else { Subject::Others }
    }

    fn sweep(&mut self, now: Timestamp) {
        self.last_sweep = now;
        for (_, series) in self.services.extract_if(|_, series| series.last_attempt.duration_until(now) >= STALE) {
            self.handshakes.remove(&series.labels);
            self.dns_seconds.remove(&series.labels);
            series
                .late_failures
                .into_keys()
                .for_each(|code| _ = self.late_failures.remove(&with_cause(&series.labels, code)));
            series.flows.into_keys().for_each(|result| _ = self.flows.remove(&with_result(&series.labels, result)));
            series
                .dns_responses
                .into_keys()
                .for_each(|code| _ = self.dns_responses.remove(&with_code(&series.labels, code)));
            series
                .attempts
                .into_keys()
                .for_each(|result| _ = self.attempts.remove(&with_result(&series.labels, result)));
        }
    }
}

impl Subject {
    fn labels(&self) -> Labels {
        let (namespace, name) = match self {
            Self::NoService => ("", ""),
            Self::Service(service) => (service.namespace.as_str(), service.name.as_str()),
            Self::Others => (OTHERS, OTHERS),
        };
        vec![("namespace", label(namespace)), ("service", label(name))]
    }
}

/// A name may come from a rule's comment, so it may be anything.
fn label(name: &str) -> String {
    printable(name).chars().take(MAX_LABEL).collect()
}

fn with_result(labels: &Labels, (outcome, cause): (Outcome, Option<CauseCode>)) -> Labels {
    let result = [("outcome", <&str>::from(outcome)), ("cause", cause.as_ref().map_or("", AsRef::as_ref))];
    labels.iter().cloned().chain(result.map(|(key, value)| (key, value.into()))).collect()
}

fn with_cause(labels: &Labels, code: CauseCode) -> Labels {
    labels.iter().cloned().chain([("cause", code.to_string())]).collect()
}

fn with_code(labels: &Labels, code: ResponseCode) -> Labels {
    labels.iter().cloned().chain([("code", code.to_string())]).collect()
}
