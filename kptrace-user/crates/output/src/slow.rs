//! Says where a slow handshake's time went.

use std::time::Duration;

use model::{
    report::{Note, NoteCode, Report, Scope, Step, StepPlace},
    text,
};

use crate::story::packet_name;

/// The time between two steps of a path.
struct Gap<'a> {
    time: Duration,
    from: &'a Step,
    to: &'a Step,
    /// The node that had the packets in between. Its own time is not part of the gap.
    far_node: Option<&'a str>,
}

/// `None` unless it was answered after more than `limit`.
pub fn note(report: &Report, limit: Duration) -> Option<Note> {
    let (whole, waited) = (report.answer_time().filter(|time| *time > limit)?, report.time_before_last_try());
    let longest = gaps(&report.path[..report.handshake_steps()]).into_iter().max_by_key(|gap| gap.time);
    let part = match longest.filter(|gap| gap.time >= waited) {
        Some(gap) => {
            format!(
                "Of that, {} passed between {} and {}{}.",
                text::time(gap.time),
                at(gap.from),
                at(gap.to),
                place(&gap)
            )
        }
        None => format!("Of that, {} passed before the client sent the SYN that was answered.", text::time(waited)),
    };
    Some(Note { code: NoteCode::Slow, summary: format!("The answer took {}. {part}", text::time(whole)) })
}

/// Each node's steps are timed by its own clock, so the way to another is timed there and back.
fn gaps(path: &[Step]) -> Vec<Gap<'_>> {
    let between = |from: &Step, to: &Step| Duration::try_from(from.time.duration_until(to.time)).unwrap_or_default();
    let (mut gaps, mut departures) = (Vec::new(), Vec::<(&Step, &Step)>::new());
    for (last, next) in path.iter().zip(path.iter().skip(1)) {
        if last.node == next.node {
            gaps.push(Gap { time: between(last, next), from: last, to: next, far_node: None });
        } else if let Some((left, arrived)) = departures.pop_if(|(left, _)| left.node == next.node) {
            let time = between(left, next).saturating_sub(between(arrived, last));
            gaps.push(Gap { time, from: left, to: next, far_node: arrived.node.as_deref() });
        } else {
            departures.push((last, next));
        }
    }
    gaps
}

/// "the SYN leaving by eth0".
fn at(step: &Step) -> String {
    let device = |name: &Option<_>| name.as_deref().unwrap_or("a device").to_owned();
    let what = match step.place {
        StepPlace::Received => format!("arriving on {}", device(&step.in_device)),
        StepPlace::Sent => format!("being queued for {}", device(&step.out_device)),
        StepPlace::Hook(hook) => format!("leaving {hook}"),
        StepPlace::Kernel => "being freed".into(),
    };
    let pod = if step.scope == Scope::Node { "" } else { " in the pod" };
    let node = step.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    format!("the {} {what}{pod}{node}", packet_name(step))
}

fn place(Gap { from, to, far_node, .. }: &Gap) -> String {
    let is_turn = from.packet != to.packet;
    match (far_node, from.place, to.place) {
        (Some(node), ..) => format!(". That is on the way to {node} and back, or in a device's queue at either end"),
        (None, StepPlace::Sent, StepPlace::Received) if is_turn => {
            ". That is in that device's queue, on the network, or on the server's machine".into()
        }
        (None, StepPlace::Sent, _) => ". That is in that device's queue".into(),
        (None, _, StepPlace::Hook(hook)) if !is_turn => format!(". That is in {hook}, as in its rules or an NFQUEUE"),
        (None, StepPlace::Hook(_), StepPlace::Sent) if !is_turn => {
            ". That is where a packet waits for the next hop's address".into()
        }
        (None, ..) if is_turn => ". That is where the server answers".into(),
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use recording::sample;

    use super::*;

    const DELAY: SignedDuration = SignedDuration::from_millis(266);
    const LIMIT: Duration = Duration::from_millis(100);

    /// Across two nodes, of which the second's clock is an hour ahead.
    fn healthy() -> Report {
        let all = sample::closed(&sample::replay(sample::CLUSTER_1).unwrap());
        let mut report = Report::clone(all.iter().find(|it| it.has_worked() && it.hops.len() == 2).unwrap());
        let far = report.path.iter_mut().filter(|step| step.node.as_ref() != Some(&report.node));
        far.for_each(|step| step.time += SignedDuration::from_hours(1));
        report
    }

    fn delayed_before(index: usize) -> String {
        let mut report = healthy();
        report.path[index..].iter_mut().for_each(|step| step.time += DELAY);
        report.reply_microseconds = report.reply_microseconds.map(|time| time + DELAY.as_micros() as u64);
        note(&report, LIMIT).unwrap().summary
    }

    #[test]
    fn a_quick_handshake_gets_no_note_whatever_the_clocks_say() {
        assert_eq!(note(&healthy(), LIMIT), None);
    }

    #[test]
    fn a_delay_is_found_wherever_it_is() {
        let path = healthy().path;
        for index in 1..path.len() {
            let words = delayed_before(index);
            let expected = match path[index - 1].node == path[index].node {
                true => format!("between {} and {}", at(&path[index - 1]), at(&path[index])),
                false => "and back".into(),
            };
            assert!(words.contains("Of that, 266 ms") && words.contains(&expected), "{index}: {words}");
        }
    }

    #[test]
    fn a_syn_that_was_sent_again_counts() {
        let mut report = Report { syns: 2, ..healthy() };
        report.time -= SignedDuration::from_secs(1);
        assert!(note(&report, LIMIT).unwrap().summary.contains("1.00 s passed before the client sent"));
    }
}
