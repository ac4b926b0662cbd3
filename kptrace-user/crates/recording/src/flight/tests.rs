use std::{fs, path::Path, sync::Arc, thread, time::Duration};

use jiff::{SignedDuration, Timestamp};
use model::{
    histogram::Histogram,
    net::Address,
    report::{Record, Report, StatusEvent},
};
use proptest::prelude::*;
use smol_str::format_smolstr;

use super::{FlightRecorder, Keep, encoder::Encoder, pieces};
use crate::{Replay, sample};

fn healthy() -> Report {
    Report::clone(sample::reports().iter().find(|report| report.has_worked() && report.dnat.is_some()).unwrap())
}

fn failed() -> Report {
    Report::clone(sample::reports().iter().find(|report| report.cause.is_some()).unwrap())
}

fn numbered(report: &Report, number: u32) -> Arc<Report> {
    let sequence = Some(number.wrapping_mul(0x9e37_79b1));
    Report { id: format_smolstr!("run-{number}"), sequence, ..report.clone() }.into()
}

fn encode(keep: Keep, is_of_cluster: bool, records: &[Record]) -> Vec<u8> {
    let mut encoder = Encoder::new(keep, "master1".into(), is_of_cluster, Timestamp::UNIX_EPOCH);
    records.iter().for_each(|record| encoder.add(record));
    encoder.end(Timestamp::UNIX_EPOCH);
    encoder.bytes
}

fn replay(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<Record> {
    let mut replay = Replay::default();
    paths.into_iter().for_each(|path| replay.add_file(path.as_ref()).unwrap());
    let records = replay.by_ref().collect();
    replay.into_result().unwrap();
    records
}

/// The attempts and the failures, by the last `end`.
fn totals(records: &[Record]) -> (u64, u64) {
    match records.last() {
        Some(Record::Status(model::report::Status { event: StatusEvent::End { attempts, failures, .. }, .. })) => {
            (*attempts, *failures)
        }
        last => panic!("it ends in {last:?}"),
    }
}

fn warnings(records: &[Record]) -> Vec<&str> {
    fn reason(record: &Record) -> Option<&str> {
        let Record::Status(status) = record else { return None };
        if let StatusEvent::RecordingLost { reason, .. } = &status.event { Some(reason) } else { None }
    }
    records.iter().filter_map(reason).collect()
}

/// Records so many failures, each with ten healthy attempts.
fn record(name: &Path, failures: u32) {
    let recording =
        FlightRecorder::create(name, Keep::Failures, Some(pieces::MIN_SIZE)).unwrap().start(false, drop).unwrap();
    let (mut input, [healthy, failed]) = (recording.input(), [healthy(), failed()]);
    input(&sample::records()[0]);
    for number in 0..failures * 11 {
        let report = numbered(if number % 11 == 0 { &failed } else { &healthy }, number);
        [Record::Attempt(report.clone()), Record::Closed(report)].iter().for_each(&mut input);
        while super::lock(&recording.queue).records.len() > 2000 {
            recording.writer.unpark();
            thread::sleep(Duration::from_millis(1));
        }
    }
    recording.finish().unwrap();
}

#[test]
fn every_report_comes_back_whole_from_a_node_and_from_a_cluster() {
    for (recording, is_of_cluster) in
        [(sample::VERSION_1, false), (sample::CLUSTER_1, true), (sample::SILENT_MASTER, true)]
    {
        let live = sample::replay(recording).unwrap();
        let again = sample::replay(encode(Keep::All, is_of_cluster, &live)).unwrap();
        let reports = |records: &[Record]| {
            let all = records.iter().filter(|record| !matches!(record, Record::Status(_)));
            Vec::from_iter(all.map(|record| format!("{record:?}")))
        };
        assert!(reports(&live) == reports(&again));
    }
}

#[test]
fn an_attempt_that_fails_after_it_was_counted_is_counted_once() {
    let (first, later) = (numbered(&healthy(), 1), numbered(&failed(), 1));
    let mut encoder = Encoder::new(Keep::Failures, "master1".into(), false, Timestamp::UNIX_EPOCH);
    encoder.add(&Record::Attempt(first));
    encoder.add_counts(Timestamp::UNIX_EPOCH);
    [Record::Attempt(later.clone()), Record::Closed(later)].iter().for_each(|record| encoder.add(record));
    encoder.end(Timestamp::UNIX_EPOCH);
    assert_eq!(totals(&sample::replay(encoder.bytes).unwrap()), (1, 1));
}

#[test]
fn ten_minutes_of_healthy_attempts_take_less_than_their_share_of_50_mb_a_day() {
    const FLUSHES: u32 = 750;
    let (healthy, mut now) = (healthy(), Timestamp::now());
    let mut encoder = Encoder::new(Keep::Failures, "master1".into(), false, now);
    for flush in 0..FLUSHES {
        // The size turns on the endpoints and the spread of times, and hardly on how many attempts each has.
        for number in flush * 40..(flush + 1) * 40 {
            let dnat = healthy.dnat.map(|endpoint| Address { port: (number % 20) as u16, ..endpoint });
            let reply_microseconds = Some(50 + u64::from(number * 7919 % 2003));
            let report = numbered(&Report { dnat, reply_microseconds, path: Vec::new(), ..healthy.clone() }, number);
            [Record::Attempt(report.clone()), Record::Closed(report)].iter().for_each(|record| encoder.add(record));
        }
        now += SignedDuration::from_millis(800);
        encoder.add_counts(now);
    }
    encoder.end(now);
    assert!(encoder.bytes.len() < 50_000_000 / (24 * 6), "{}", encoder.bytes.len());
    let (records, mut times) = (sample::replay(encoder.bytes).unwrap(), Histogram::default());
    records.iter().for_each(|record| {
        if let Record::Repeats(repeats) = record {
            times.merge(&repeats.times)
        }
    });
    assert_eq!((totals(&records), times.buckets.values().sum::<u64>()), ((30_000, 0), 30_000));
}

#[test]
fn the_pieces_stay_within_their_size_and_replay_alone_and_together() {
    let directory = tempfile::tempdir().unwrap();
    let (name, stranger) = (directory.path().join("night.kpt"), directory.path().join("night.000001.kpt"));
    fs::write(&stranger, "not kptrace's").unwrap();
    record(&name, 700);
    let pieces: Vec<_> = pieces::list(&name).into_values().filter(|piece| *piece != stranger).collect();
    let size: u64 = pieces.iter().map(|piece| piece.metadata().unwrap().len()).sum();
    assert!((pieces::MIN_SIZE / 4 * 3..=pieces::MIN_SIZE).contains(&size), "{size}");
    assert!(stranger.exists() && !pieces[0].ends_with("night.000002.kpt"));

    let alone: Vec<_> = pieces.iter().map(|piece| replay([piece])).collect();
    for records in &alone {
        assert!(matches!(&records[0], Record::Status(status) if matches!(status.event, StatusEvent::Start(_))));
        assert!(warnings(records).is_empty() && sample::closed(records).iter().all(|report| report.cause.is_some()));
    }
    let together = replay(pieces.iter().rev());
    let ((attempts, failures), closed) = (totals(&together), sample::closed(&together));
    assert!(warnings(&together).is_empty() && attempts.abs_diff(failures * 11) <= 10);
    let numbers: Vec<u32> = closed.iter().map(|report| report.id["run-".len()..].parse().unwrap()).collect();
    assert!(numbers.iter().copied().eq((700 - failures as u32..700).map(|number| number * 11)));

    let gapped = replay([&pieces[0], &pieces[2]]);
    assert!(matches!(warnings(&gapped)[..], [only] if only.contains("a piece is missing")));
}

#[test]
fn a_later_watch_goes_on_under_the_same_name_and_one_at_the_same_time_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let name = directory.path().join("night.kpt.zst");
    (1..=2).for_each(|failures| record(&name, failures));
    assert_eq!(Vec::from_iter(pieces::list(&name).into_keys()), [1, 2]);
    assert_eq!(sample::closed(&replay([&name])).len(), 3);
    let create = || FlightRecorder::create(&name, Keep::All, Some(pieces::MIN_SIZE));
    let first = create().unwrap();
    assert!(create().is_err_and(|error| error.to_string().contains("another watch is writing")));
    drop(first);
    assert_eq!(pieces::list(&name).len(), 2);
}

#[test]
fn any_recording_replays_from_zstd_even_if_that_was_never_finished() {
    let flight = encode(Keep::All, false, &sample::records());
    for plain in [sample::VERSION_1.as_bytes(), sample::CLUSTER_1.as_bytes(), &flight] {
        let (whole, mut encoder) = (sample::replay(plain).unwrap(), zstd::Encoder::new(Vec::new(), 0).unwrap());
        std::io::Write::write_all(&mut encoder, &plain[..plain.len() - 5]).unwrap();
        std::io::Write::flush(&mut encoder).unwrap();
        let cut = sample::replay(encoder.get_ref().clone()).unwrap();
        assert!(warnings(&cut)[0].contains("cut short") && sample::closed(&cut).len() == sample::closed(&whole).len());
        let packed = sample::replay(zstd::encode_all(plain, 0).unwrap()).unwrap();
        assert_eq!(format!("{packed:?}"), format!("{whole:?}"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..model::testing::seeded() })]

    #[test]
    fn a_damaged_piece_replays_to_an_end_or_to_an_error(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..5), 1..6),
        number in "0|255|65535|9223372036854775807|18446744073709551615",
    ) {
        let text = String::from_utf8(encode(Keep::Failures, false, &sample::records())).unwrap();
        match sample::replay(sample::damaged(&text, &edits, &number)) {
            Ok(records) => prop_assert!(totals(&records).1 <= 2 * sample::reports().len() as u64),
            Err(error) => prop_assert!(error.to_string().starts_with("cannot replay all of")),
        }
    }
}
