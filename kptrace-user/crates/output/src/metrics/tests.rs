use std::{
    io::{Read, Write},
    net::TcpStream,
};

use recording::sample;

use super::*;

fn scrape(registry: &Registry) -> String {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry).unwrap();
    text
}

fn sum(text: &str, start: &str) -> f64 {
    let lines = text.lines().filter(|line| line.starts_with(start));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
}

fn visit(template: &Report, service: &str, later: SignedDuration) -> Record {
    let mut report = Report { time: template.time + later, ..template.clone() };
    report.service.as_mut().unwrap().name = ObjectName { namespace: "shop".into(), name: service.into() };
    Record::Closed(report.into())
}

#[test]
fn each_attempt_counts_once_and_only_answers_are_timed() {
    let ((mut metrics, registry), reports) = (Metrics::new(), sample::reports());
    sample::records().iter().for_each(|record| metrics.count(record));
    let text = scrape(&registry);
    let answered = reports.iter().filter(|report| report.outcome == Outcome::Answered).count();
    assert_eq!(sum(&text, "kptrace_attempts_total{"), reports.len() as f64);
    assert_eq!(sum(&text, "kptrace_handshake_seconds_count{"), answered as f64);
    let dropped = r#"{namespace="kube-system",service="kubernetes-dashboard",outcome="dropped",cause="firewall-drop"}"#;
    assert_eq!(sum(&text, &format!("kptrace_attempts_total{dropped}")), 1.0, "{text}");
    assert!(text.contains("kptrace_lost_total{kind=\"events\"} 0\n"), "{text}");
}

/// The stored page is a scrape of the first release, after one connection to no Service.
#[test]
fn every_released_series_is_still_there() {
    let (mut metrics, registry) = Metrics::new();
    sample::records().iter().for_each(|record| metrics.count(record));
    metrics.count(&Record::Closed(Report { service: None, ..Report::clone(&sample::reports()[0]) }.into()));
    let text = scrape(&registry);
    let released =
        include_str!("../../../../../tests/released/metrics.txt").replace("0.1.0", env!("CARGO_PKG_VERSION"));
    for line in released.lines().filter(|line| !line.starts_with("# HELP")) {
        let without_value = if line.starts_with('#') { line } else { line.rsplit_once(' ').unwrap().0 };
        assert!(text.contains(without_value), "{without_value} is not in:\n{text}");
    }
}

#[test]
fn series_stay_bounded_and_stale_services_make_room() {
    let ((mut metrics, registry), template) = (Metrics::new(), &sample::reports()[0]);
    (0..MAX_SERVICES + 20).for_each(|n| metrics.count(&visit(template, &format!("s{n}"), SignedDuration::ZERO)));
    let text = scrape(&registry);
    assert_eq!(text.matches("kptrace_attempts_total{").count(), MAX_SERVICES + 1);
    assert_eq!(sum(&text, "kptrace_attempts_total{namespace=\"_other\""), 20.0);

    metrics.count(&visit(template, "s0", STALE));
    metrics.count(&visit(template, "new", STALE));
    let text = scrape(&registry);
    assert_eq!(sum(&text, "kptrace_attempts_total{namespace=\"shop\",service=\"s0\""), 2.0);
    assert_eq!(sum(&text, "kptrace_attempts_total{namespace=\"shop\",service=\"new\""), 1.0);
    assert!(!text.contains("\"s1\""));
}

#[test]
fn endpoints_stay_bounded_and_those_that_are_gone_are_dropped() {
    let (mut metrics, registry) = Metrics::new();
    let template = sample::reports().into_iter().find(|report| report.dnat.is_some() && report.has_worked()).unwrap();
    let mut visit = |port: usize, later| {
        let dnat = template.dnat.map(|endpoint| model::net::Address { port: port as u16, ..endpoint });
        metrics.count(&Record::Closed(Report { dnat, time: template.time + later, ..Report::clone(&template) }.into()));
    };
    (0..endpoints::MAX_ENDPOINTS + 20).for_each(|port| visit(port, SignedDuration::ZERO));
    let text = scrape(&registry);
    assert_eq!(text.matches("kptrace_endpoint_attempts_total{").count(), 2 * (endpoints::MAX_ENDPOINTS + 1));
    assert_eq!(sum(&text, "kptrace_endpoint_attempts_total{namespace=\"_other\""), 20.0);
    visit(5000, endpoints::STALE);
    assert_eq!(scrape(&registry).matches("kptrace_endpoint_attempts_total{").count(), 2);
}

#[test]
fn a_name_cannot_forge_a_series() {
    let (mut metrics, registry) = Metrics::new();
    metrics.count(&visit(&sample::reports()[0], "x\"} 9\nforged 1\x1b", SignedDuration::ZERO));
    let text = scrape(&registry);
    assert!(text.contains(r#"service="x\"} 9\\nforged 1\\u{1b}""#), "{text}");
}

/// Serves the stored recording's metrics on loopback.
fn serve() -> SocketAddr {
    let (mut metrics, registry) = Metrics::new();
    sample::records().iter().for_each(|record| metrics.count(record));
    server::start(([127, 0, 0, 1], 0).into(), registry).unwrap()
}

fn get(address: SocketAddr, path: &str, accept: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: node\r\nAccept: {accept}\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn open_metrics_is_only_for_a_scraper_that_prefers_it() {
    let address = serve();
    for (accept, is_open_metrics) in [
        ("*/*", false),
        ("text/plain;version=0.0.4", false),
        ("application/openmetrics-text;q=0", false),
        ("application/openmetrics-text;q=0.2, text/plain", false),
        ("application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2", true),
    ] {
        let answer = get(address, "/metrics?x=1", accept);
        let signs = ["content-type: application/openmetrics-text", "# TYPE kptrace_build info\n", "# EOF\n"];
        assert_eq!(signs.map(|sign| answer.contains(sign)), [is_open_metrics; 3], "for {accept}:\n{answer}");
        assert!(answer.starts_with("HTTP/1.1 200") && answer.contains("kptrace_build_info{"), "{answer}");
    }
    assert!(get(address, "/", "*/*").starts_with("HTTP/1.1 404"));
}

#[test]
fn idle_connections_make_room_for_a_scrape_and_are_counted() {
    let address = serve();
    let idle: Vec<_> = (0..server::MAX_CONNECTIONS + 20).map(|_| TcpStream::connect(address).unwrap()).collect();
    assert_eq!(sum(&get(address, "/metrics", "*/*"), "kptrace_scrape_connections_evicted_total"), 21.0);
    assert_eq!((&idle[0]).read(&mut [0]).unwrap(), 0);
}
