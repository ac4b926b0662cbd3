use std::{iter::repeat_n, sync::Arc};

use model::report::{Loss, Report};
use recording::sample;

use super::*;

/// A feed whose output reads nothing until the sender is dropped, and then passes everything on.
fn stalled(gate: Gate, format: Format) -> (Feed, Sender<()>, Receiver<Record>) {
    let ((resume, stall), (shown, seen)) = (mpsc::channel(), mpsc::channel());
    let show = move |records: &Receiver<Record>| {
        let _ = stall.recv();
        records.iter().for_each(|record| shown.send(record).unwrap());
        Ok(())
    };
    (Feed::start_with(gate, format, show).unwrap(), resume, seen)
}

#[tokio::test]
async fn a_stalled_reader_is_told_of_every_loss() {
    let ((mut feed, resume, seen), report) = (stalled(Gate::default(), Format::Ecs), &sample::reports()[0]);
    let attempt = |n: usize| {
        let report = Arc::new(Report { id: n.to_string().into(), ..Report::clone(report) });
        [Record::Attempt(report.clone()), Record::Closed(report)]
    };
    assert_eq!(feed.offer((0..QUEUE + 10).flat_map(attempt)), 10);
    let event = StatusEvent::Lost { lost: Loss { records: 2, ..Loss::default() } };
    let status = Record::Status(Status { time: report.time, node: report.node.clone(), event });
    assert_eq!(feed.offer(repeat_n(status, 5 * MAX_HELD)), 0);
    drop(resume);
    feed.close().await.unwrap();
    let seen: Vec<_> = seen.iter().collect();
    assert_eq!(seen.len(), QUEUE + 1);
    let Record::Status(Status { event: StatusEvent::Lost { lost }, .. }) = seen[QUEUE] else { panic!("no loss") };
    assert_eq!(lost.records, 10 * MAX_HELD as u64);
}

#[tokio::test]
async fn the_gate_holds_for_outputs_that_wait_for_the_close() {
    let (mut feed, resume, seen) = stalled(Gate { failures: true, count: Some(2), ..Gate::default() }, Format::Ocsf);
    drop(resume);
    sample::records().into_iter().for_each(|record| assert!(feed.send(record)));
    feed.close().await.unwrap();
    let shown = sample::closed(&seen.iter().collect::<Vec<_>>());
    assert_eq!(shown.iter().map(|report| report.cause.is_some()).collect::<Vec<_>>(), [true, true]);
}
