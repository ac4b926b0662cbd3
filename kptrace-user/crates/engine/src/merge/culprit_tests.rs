//! Who is blamed, for what real kernels did.

use model::report::{NodeProblem, StepPacket};
use recording::sample::{self, SCENARIOS, closed};

use super::*;

/// The node's last word on the only attempt of a stored scenario.
fn part(name: &str) -> Option<Arc<Report>> {
    closed(&sample::replay(SCENARIOS[name].as_str()).unwrap()).pop()
}

fn merged(parts: &[Arc<Report>]) -> Vec<Record> {
    let mut merge = Merge::new(parts.iter().map(|part| (part.node.clone(), Timing::Measured)));
    for (node, report) in parts.iter().cloned().enumerate() {
        merge.hear(node, Moment(1), Said::Attempt { report, is_asked: node == 0 });
    }
    merge.finish();
    merge.records
}

/// "culprit: attempts, fix".
fn findings(records: &[Record]) -> Vec<String> {
    let words = |record: &Record| match record {
        Record::Status(Status { event: StatusEvent::Culprit(it), .. }) => {
            Some(format!("{}: {}, {}", it.culprit, it.attempts, it.cause.fix.summary))
        }
        _ => None,
    };
    records.iter().filter_map(words).collect()
}

#[test]
fn each_scenario_has_its_culprit() {
    let line = |name: &String| {
        let scenario = name.strip_suffix("/iptables-nft/watch.kpt")?;
        let cause = closed(&merged(&[part(name)?])).pop()?.cause.clone()?;
        let words = format!("{} {} {}", cause.summary, cause.evidence.join(" "), cause.fix.summary);
        assert!(!words.contains("his node"), "{scenario} does not say which node: {words}");
        Some(format!("{scenario}: {} on {}\n", cause.code, cause.culprit.unwrap()))
    };
    insta::assert_snapshot!(SCENARIOS.keys().filter_map(line).collect::<String>());
}

#[test]
fn a_node_that_fails_the_others_is_one_culprit_with_the_fix_for_all() {
    let records = sample::replay(sample::SILENT_MASTER).unwrap();
    let failed: Vec<_> = closed(&records).into_iter().filter(|report| report.cause.is_some()).collect();
    assert!(failed.iter().any(|report| report.node != "master1"));
    let fix = "On master1: Restore the jump, or restart kube-proxy, and find what flushed FORWARD.";
    assert_eq!(findings(&records), [format!("master1: {}, {fix}", failed.len())]);
}

/// The entry's part is of a real IPVS, and the pod's node gets what that sent.
#[test]
fn a_syn_that_ipvs_sent_on_is_joined_and_counted_once() {
    let entry = part("ipvs-silent-master/ipvs-linux-6.12/watch.kpt").unwrap();
    let left = entry.path.iter().rfind(|step| step.packet == StepPacket::Syn).unwrap();
    let (client, destination) = (left.source, left.destination);
    assert_eq!(Some(destination), entry.ipvs.as_ref().unwrap().server);
    let mut onward = Report::clone(&sample::joined(40001));
    onward.path.retain(|step| step.node.as_deref() == Some("master2"));
    let (node, hops, sequence) = ("master2".into(), Vec::new(), entry.sequence);
    let onward = Report { node, hops, sequence, client, destination, dnat: None, snat: None, ..onward };

    let records = merged(&[entry, onward.into()]);
    let [whole] = &closed(&records)[..] else { panic!("there is not just one attempt") };
    assert_eq!((whole.route().as_str(), whole.ipvs.is_some()), ("master1 → master2", true));
    assert!(matches!(&findings(&records)[..], [only] if only.starts_with("master1: 1,")));
}

#[test]
fn a_new_agent_vouches_for_nothing_before_its_start() {
    let mut nodes = Nodes::new([("master2".into(), Timing::Measured)]);
    let (node, second) = (&mut nodes[NodeId(0)], |count: u64| Moment(count * 1_000_000_000));
    let lost = StatusEvent::NodeLost { problem: NodeProblem::Failed, reason: String::new() };
    let start = || StatusEvent::Start(Default::default());
    for (event, at) in [(start(), 1), (lost, 10), (start(), 20)] {
        node.note(&Status { time: Default::default(), node: node.name.clone(), event }, second(at));
    }
    node.progress(Default::default(), second(60), second(60));
    let is_evidence = |at| {
        let silence = node.silence_about(node_coverage::Span { from: second(at), to: second(at) });
        matches!(silence, node_coverage::Silence::Conclusive)
    };
    assert_eq!([15, 25].map(is_evidence), [false, true]);
}
