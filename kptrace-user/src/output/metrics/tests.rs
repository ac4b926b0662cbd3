use super::*;
use crate::recording::sample;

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
    let released = include_str!("../../../../tests/released/metrics.txt").replace("0.1.0", env!("CARGO_PKG_VERSION"));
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
fn a_name_cannot_forge_a_series() {
    let (mut metrics, registry) = Metrics::new();
    metrics.count(&visit(&sample::reports()[0], "x\"} 9\nforged 1\x1b", SignedDuration::ZERO));
    let text = scrape(&registry);
    assert!(text.contains(r#"service="x\"} 9\\nforged 1\\u{1b}""#), "{text}");
}
