//! Answers the engine's questions about the node on threads of their own, so that tracing never
//! waits for netlink, `/proc` or another program.

use std::{io, sync::Arc, thread, time::Duration};

// The standard library's bounded channel would take the memory for a full queue at once.
use flume::{Receiver, RecvTimeoutError, Sender};
use linux::{
    facts::Reader,
    rulebook::{legacy, pace},
};
use model::facts::{Need, Topic};
use tokio::sync::oneshot;

use super::{Events, backlog::Backlog};
use crate::commands::watch::Event;

/// A question that is not asked in time only makes a report less specific.
const QUEUE: usize = 8192;

pub struct Lookups {
    quick: Sender<Need>,
    slow: Sender<Need>,
    rules: Sender<Need>,
    printing: Sender<Need>,
    verdicts: Sender<Need>,
    translations: Sender<Need>,
    counters: Sender<Need>,
}

impl Lookups {
    /// `has_counted` is dropped once the rules' counters have been read for the first time.
    pub fn start(events: &Events, has_counted: oneshot::Sender<()>) -> io::Result<Self> {
        let cache = Arc::default();
        let spawn = |name: &str, has_counted| {
            let (sender, needs) = flume::bounded(QUEUE);
            let (events, reader) = (events.clone(), Reader::sharing(Arc::clone(&cache)));
            thread::Builder::new()
                .name(name.into())
                .spawn(move || serve(reader, &needs, &events, has_counted))
                .map(|_| sender)
        };
        let worker = |name| spawn(name, None);
        let rules = worker("rules")?;
        // A large chain takes a while to read. A legacy table is read whole, so one thread keeps the one copy.
        let has_legacy_tables = legacy::has_nat_table();
        let evaluator = |name| if has_legacy_tables { Ok(rules.clone()) } else { worker(name) };
        Ok(Self {
            quick: worker("node")?,
            slow: worker("processes")?,
            printing: evaluator("rule-text")?,
            verdicts: evaluator("verdicts")?,
            translations: evaluator("translations")?,
            counters: spawn("counters", Some(has_counted))?,
            rules,
        })
    }

    pub fn ask(&self, need: Need) {
        let worker = match &need.query.topic {
            Topic::Owner(_) | Topic::Function(_) | Topic::Iptables(_) | Topic::KubeProxy(_) | Topic::Established(_) => {
                &self.slow
            }
            Topic::TracedRule(_) | Topic::ProxyTargets(_) => &self.printing,
            topic if topic.is_about_translation() => &self.translations,
            Topic::Counter(_) => &self.counters,
            Topic::Evaluation(_) | Topic::LinkEvaluation(_) => &self.verdicts,
            topic if topic.is_about_rules() => &self.rules,
            _ => &self.quick,
        };
        let _ = worker.try_send(need);
    }
}

/// The one thread that is given `has_counted` also keeps reading the counters.
fn serve(mut reader: Reader, needs: &Receiver<Need>, events: &Events, mut has_counted: Option<oneshot::Sender<()>>) {
    let (mut backlog, is_counting) = (Backlog::default(), has_counted.is_some());
    loop {
        let next_sweep = if is_counting { reader.follow_rules() } else { host::now() + Duration::from_hours(1) };
        has_counted.take();
        needs.try_iter().for_each(|need| backlog.add(need));
        let now = host::now();
        let wait = match backlog.next() {
            Some((query, due)) if due <= now => {
                let not_before = backlog.take(&query, now);
                let (fact, cost) = pace::measure(|| reader.read(not_before, query));
                backlog.rest(&fact, cost);
                if events.blocking_send(Event::Fact(fact)).is_err() {
                    return;
                }
                continue;
            }
            Some((_, due)) => due.min(next_sweep).since(now),
            None => next_sweep.since(now),
        };
        match needs.recv_timeout(wait) {
            Ok(need) => backlog.add(need),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
