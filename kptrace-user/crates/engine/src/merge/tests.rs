//! The parts are real ones, from the stored recording of a cluster.

use std::sync::LazyLock;

use jiff::Timestamp;
use model::{
    coverage::Coverage,
    report::{CauseCode, Certainty, Direction, Loss, NodeProblem},
};
use proptest::prelude::*;
use recording::sample::{self, CLUSTER_1, closed};
use wire::recording::cluster::Line;

use super::*;

const NODES: [&str; 3] = ["master1", "master2", "master3"];
const MASTER2: usize = 1;

// The clients' ports.
const HEALTHY: u16 = 40001;
const DROPPED_ON_MASTER2: u16 = 40004;
const LOST: u16 = 40005;
const REPLY_LOST: u16 = 40006;

type Heard = (usize, Moment, Option<Said>);

fn heard() -> Vec<Heard> {
    let lines = CLUSTER_1.lines().skip(1).map(|line| serde_json::from_str::<Line>(line).unwrap());
    lines.map(|Line { at, node, said, .. }| (node, at, said.and_then(|it| it.tell(&NODES[node].into(), at)))).collect()
}

fn merge_of(timing: Timing) -> Merge {
    Merge::new(NODES.map(|node| (node.into(), timing)))
}

fn play(mut merge: Merge, heard: Vec<Heard>) -> Vec<Record> {
    for (node, at, said) in heard {
        said.into_iter().for_each(|said| merge.hear(node, at, said));
        merge.tick(at);
    }
    merge.finish();
    assert_eq!((merge.open_attempts.weight(), merge.is_waiting()), (0, false));
    merge.records
}

/// Every cause that was ever shown for the attempt.
fn causes(records: &[Record], port: u16) -> Vec<Option<CauseCode>> {
    let shown = records.iter().filter_map(|record| if let Record::Attempt(it) = record { Some(it) } else { None });
    shown.filter(|it| it.client.port == port).map(|it| it.cause.as_ref().map(|cause| cause.code)).collect()
}

fn status(event: StatusEvent) -> Option<Said> {
    Some(Said::Status(Status { time: Timestamp::UNIX_EPOCH, node: NODES[MASTER2].into(), event }))
}

fn place_of(heard: &[Heard], port: u16) -> usize {
    let is_it = |said: &Option<Said>| matches!(said, Some(Said::Attempt { report, .. }) if report.client.port == port);
    heard.iter().position(|(_, _, said)| is_it(said)).unwrap()
}

/// If this fails, mend the reader and not the file: users have such files.
#[test]
fn the_stored_cluster_recording_replays_whole() {
    let records = sample::replay(CLUSTER_1).unwrap();
    let line = |report: &Arc<Report>| {
        let cause = report.cause.as_ref().map(|it| format!("{} on {}: {}", it.code, report.blamed_node(), it.summary));
        let route = report.route();
        format!("{} {route} {} {}\n", report.client, report.headline(), cause.unwrap_or("-".into()))
    };
    let mut reports = closed(&records);
    reports.sort_by_key(|report| report.client.port);
    insta::assert_snapshot!(reports.iter().map(line).collect::<String>());
    // No guess came before the whole attempt.
    assert!(reports.iter().all(|report| causes(&records, report.client.port).len() == 1));
}

#[test]
fn a_joined_path_goes_there_and_back() {
    let report = sample::joined(40002);
    let mut nodes: Vec<_> = report.path.iter().map(|step| step.node.as_deref().unwrap()).collect();
    nodes.dedup();
    assert_eq!(nodes, ["master3", "master1", "master2", "master1", "master3"]);
    assert_eq!(report.listener.as_ref().unwrap().process, "dashboard");
    assert_eq!(sample::joined(REPLY_LOST).cause.as_ref().unwrap().direction, Direction::Reply);
}

#[test]
fn silence_is_evidence_only_from_a_node_that_was_looking() {
    type Change = fn(&mut Vec<Heard>, usize);
    fn insert(heard: &mut Vec<Heard>, at: usize, said: Option<Said>) {
        heard.insert(at, (MASTER2, heard[at].1, said));
    }
    fn cover(heard: &mut [Heard], change: fn(&mut Coverage)) {
        for (node, _, said) in heard {
            if let (MASTER2, Some(Said::Coverage(coverage))) = (*node, said) {
                change(coverage);
            }
        }
    }
    let cases: [(&str, Change); 8] = [
        ("more than could be kept", |heard, at| {
            insert(heard, at, status(StatusEvent::Lost { lost: Loss { syns: 1, ..Loss::default() } }));
        }),
        ("lost before it could report", |heard, at| {
            insert(heard, at, status(StatusEvent::NodeLost { problem: NodeProblem::Down, reason: String::new() }));
        }),
        ("not being traced at that time", |heard, _| {
            insert(heard, place_of(heard, DROPPED_ON_MASTER2) - 1, Some(Said::Stopped))
        }),
        ("not being traced at that time", |heard, at| {
            let is_start = |it: &Heard| matches!(it, (MASTER2, _, Some(Said::Status(_))));
            let (_, _, start) = heard.remove(heard.iter().position(is_start).unwrap());
            insert(heard, at, start);
        }),
        ("not selecting", |heard, _| cover(heard, |coverage| coverage.addresses.clear())),
        ("not selecting", |heard, _| {
            cover(heard, |coverage| coverage.not_from = vec!["10.32.0.0/16".parse().unwrap()])
        }),
        ("no tunnel device on UDP 8472", |heard, _| cover(heard, |coverage| coverage.tunnel_ports.clear())),
        ("late with its reports", |heard, at| {
            let late: Vec<_> = heard.extract_if(at.., |(node, ..)| *node == MASTER2).collect();
            assert!(!late.is_empty());
        }),
    ];
    for (reason, change) in cases {
        let mut heard = heard();
        let at = place_of(&heard, LOST);
        change(&mut heard, at);
        let records = play(merge_of(Timing::Measured), heard);
        assert_eq!(causes(&records, LOST), [Some(CauseCode::NoReply)], "{reason}");
        let report = closed(&records).into_iter().find(|report| report.client.port == LOST).unwrap();
        let evidence = &report.cause.as_ref().unwrap().evidence;
        assert!(
            evidence.iter().any(|line| line.starts_with("master2") && line.contains(reason)),
            "{reason}: {evidence:?}"
        );
    }
}

#[test]
fn clocks_that_nothing_confirms_make_it_inferred_or_unproven() {
    let cause = |timing| {
        let reports = closed(&play(merge_of(timing), heard()));
        reports
            .iter()
            .find(|it| it.client.port == LOST)
            .and_then(|it| it.cause.as_ref())
            .map(|it| (it.code, it.certainty))
    };
    assert_eq!(cause(Timing::Measured), Some((CauseCode::LostInTransit, Certainty::Observed)));
    assert_eq!(cause(Timing::Assumed), Some((CauseCode::LostInTransit, Certainty::Inferred)));
    assert_eq!(cause(Timing::Unknown), Some((CauseCode::NoReply, Certainty::Observed)));
}

#[test]
fn a_node_whose_clock_is_a_year_out_changes_nothing() {
    let skew =
        |line: &str| if line.contains(r#""node":1,"#) { line.replace("\"2026-", "\"2025-") } else { line.into() };
    let skewed: String = CLUSTER_1.lines().map(|line| skew(line) + "\n").collect();
    assert_ne!(skewed, CLUSTER_1);
    let [skewed, steady] = [&skewed, CLUSTER_1].map(|text| closed(&sample::replay(text).unwrap()));
    assert_eq!(skewed.len(), steady.len());
    assert!(skewed.iter().zip(steady).all(|(skewed, steady)| skewed.tells_same_story(&steady)));
}

#[test]
fn a_part_that_there_was_no_room_for_is_not_taken_for_a_lost_syn() {
    let records = play(Merge { max_weight: 0, ..merge_of(Timing::Measured) }, heard());
    for port in [DROPPED_ON_MASTER2, LOST, REPLY_LOST] {
        assert_eq!(causes(&records, port), [Some(CauseCode::NoReply)]);
    }
}

#[test]
fn a_failure_keeps_its_place_among_attempts_that_worked() {
    let mut heard = heard();
    let at = place_of(&heard, DROPPED_ON_MASTER2) - 1;
    let (_, worked, _) = PARTS.iter().find(|(_, report, _)| report.client.port == HEALTHY).unwrap();
    let flood = (0..100).map(|number| {
        let report = Report { id: number.to_string().into(), sequence: Some(number), ..Report::clone(worked) };
        (0, heard[at].1, Some(Said::Attempt { report: report.into(), is_asked: true }))
    });
    let flood: Vec<_> = flood.collect();
    heard.splice(at..at, flood);
    let records = play(Merge { max_weight: 128 << 10, ..merge_of(Timing::Measured) }, heard);
    assert_eq!(causes(&records, DROPPED_ON_MASTER2), [Some(CauseCode::FirewallDrop)]);
}

#[test]
fn an_attempt_that_is_revised_after_closing_early_counts_once() {
    let part = |port| &PARTS.iter().find(|(node, report, _)| *node == 0 && report.client.port == port).unwrap().1;
    let (worked, failed) = (Report::clone(part(HEALTHY)), part(LOST));
    let with_less = Report { rule: None, ..worked.clone() };
    let as_failure = Report { cause: failed.cause.clone(), ..worked.clone() };
    for (revision, closings, failures) in [(with_less, 1, 0), (as_failure, 2, 1)] {
        let mut heard = heard();
        heard.truncate(place_of(&heard, HEALTHY));
        let at = heard.last().unwrap().1;
        heard.extend(
            [worked.clone(), revision].map(|it| (0, at, Some(Said::Attempt { report: it.into(), is_asked: true }))),
        );
        let records = play(Merge { max_weight: 0, ..merge_of(Timing::Measured) }, heard);
        assert_eq!(closed(&records).len(), closings);
        let totals = records.iter().find_map(|record| match record {
            Record::Status(Status { event: StatusEvent::End { attempts, failures, .. }, .. }) => {
                Some((*attempts, *failures))
            }
            _ => None,
        });
        assert_eq!(totals, Some((1, failures)));
    }
}

#[test]
fn a_part_that_comes_after_the_other_has_closed_is_not_taken_for_a_lost_syn() {
    let mut heard = heard();
    let at = place_of(&heard, DROPPED_ON_MASTER2);
    let late: Vec<_> = heard.extract_if(at.., |(node, ..)| *node == 0).collect();
    let end = heard.last().unwrap().1;
    heard.extend(late.into_iter().map(|(node, _, said)| (node, end, said)));
    assert_eq!(causes(&play(merge_of(Timing::Measured), heard), DROPPED_ON_MASTER2), [Some(CauseCode::NoReply)]);
}

#[test]
fn a_cut_recording_warns_and_blames_nothing_new() {
    let whole = sample::replay(CLUSTER_1).unwrap();
    for cut in (CLUSTER_1.find('\n').unwrap()..CLUSTER_1.len() - 2).step_by(CLUSTER_1.len() / 41) {
        let records = sample::replay(&CLUSTER_1.as_bytes()[..cut]).unwrap();
        let is_warning =
            |it: &Record| matches!(it, Record::Status(Status { event: StatusEvent::RecordingLost { .. }, .. }));
        assert!(records.iter().any(is_warning), "at {cut}");
        for report in
            closed(&records).iter().filter(|it| it.cause.as_ref().is_some_and(|it| it.code == CauseCode::LostInTransit))
        {
            assert_eq!(causes(&whole, report.client.port), [Some(CauseCode::LostInTransit)], "at {cut}");
        }
    }
}

/// The last report of each node's each attempt.
static PARTS: LazyLock<Vec<(usize, Arc<Report>, bool)>> = LazyLock::new(|| {
    let mut parts: Vec<(usize, Arc<Report>, bool)> = Vec::new();
    for (node, _, said) in heard() {
        if let Some(Said::Attempt { report, is_asked }) = said {
            parts.retain(|(_, earlier, _)| earlier.id != report.id);
            parts.push((node, report, is_asked));
        }
    }
    parts
});

fn joined(parts: Vec<(usize, Arc<Report>, bool)>) -> Vec<Arc<Report>> {
    let is_setting_up = |(_, _, said): &Heard| !matches!(said, Some(Said::Attempt { .. }));
    let mut heard: Vec<_> = heard().into_iter().take_while(is_setting_up).collect();
    let now = heard.last().unwrap().1;
    heard.extend(
        parts.into_iter().map(|(node, report, is_asked)| (node, now, Some(Said::Attempt { report, is_asked }))),
    );
    let mut reports = closed(&play(merge_of(Timing::Measured), heard));
    reports.sort_by_key(|report| report.client.port);
    reports
}

#[test]
fn a_part_that_nobody_asked_for_is_not_shown_alone() {
    let onward = PARTS.iter().filter(|(_, _, is_asked)| !is_asked).cloned().collect::<Vec<_>>();
    assert!(!onward.is_empty() && joined(onward).is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..model::testing::seeded() })]

    /// Even from a scanner, which uses one sequence number for all.
    #[test]
    fn parts_join_alike_in_any_order(parts in Just(PARTS.clone()).prop_shuffle(), has_one_number: bool) {
        let renumber = |report: &Report| Arc::new(Report { sequence: Some(7), ..report.clone() });
        let parts = parts.into_iter().map(|(node, it, is_asked)| (node, if has_one_number { renumber(&it) } else { it }, is_asked));
        let (found, expected) = (joined(parts.collect()), joined(PARTS.clone()));
        prop_assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            prop_assert!(found.tells_same_story(&expected), "{found:?}\n{expected:?}");
        }
    }

    #[test]
    fn a_part_with_another_number_stays_apart(other in any::<u32>()) {
        let healthy = sample::joined(HEALTHY).sequence;
        prop_assume!(Some(other) != healthy);
        let parts = PARTS.iter().filter(|(_, report, _)| report.sequence == healthy).map(|(node, report, _)| {
            let sequence = if *node == MASTER2 { Some(other) } else { healthy };
            (*node, Arc::new(Report { sequence, ..Report::clone(report) }), true)
        });
        let reports = joined(parts.collect());
        prop_assert!(reports.len() == 2 && reports.iter().all(|report| report.hops.is_empty()));
    }

    #[test]
    fn damage_gives_an_end_and_never_a_panic(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..4), 1..40),
        number in prop::sample::select(vec!["0", "1", "65535", "9223372036854775807", "18446744073709551615"]),
    ) {
        let mut replay = recording::Replay::default();
        replay.add("damaged", std::io::Cursor::new(sample::damaged(CLUSTER_1, &edits, number))).unwrap();
        let records: Vec<_> = replay.collect();
        let shown = records.iter().filter(|it| matches!(it, Record::Attempt(_))).count();
        prop_assert!(matches!(records.last(), Some(Record::Status(_))) && closed(&records).len() <= shown);
    }
}
