//! Answers the engine's questions about the node on threads of their own, so that tracing never
//! waits for netlink, `/proc` or another program.

use std::{
    io,
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use linux::{
    facts::Reader,
    rulebook::{legacy, pace},
};
use model::{
    facts::{Need, Topic},
    net::Family,
};
use tokio::sync::oneshot;

use super::{Events, backlog::Backlog};
use crate::commands::watch::Event;

/// A question that is not asked in time only makes a report less specific.
const QUEUE: usize = 8192;

pub struct Lookups {
    quick: mpsc::SyncSender<Need>,
    slow: mpsc::SyncSender<Need>,
    rules: mpsc::SyncSender<Need>,
    printing: mpsc::SyncSender<Need>,
    verdicts: mpsc::SyncSender<Need>,
    translations: mpsc::SyncSender<Need>,
    counters: mpsc::SyncSender<Need>,
}

impl Lookups {
    /// `has_counted` is dropped once the rules' counters have been read for the first time.
    pub fn start(events: &Events, has_counted: oneshot::Sender<()>) -> io::Result<Self> {
        let spawn = |name: &str, has_counted| {
            let (sender, needs) = mpsc::sync_channel(QUEUE);
            let events = events.clone();
            thread::Builder::new().name(name.into()).spawn(move || serve(&needs, &events, has_counted)).map(|_| sender)
        };
        let worker = |name| spawn(name, None);
        let rules = worker("rules")?;
        // Evaluations run the node's tools, which take seconds for a large nat table and may hang. With
        // legacy tables every question about rules does, so one thread keeps the one dump.
        let has_legacy_tables = legacy::tables(Family::Ipv4).iter().any(|name| name == "nat");
        let evaluator = |name| if has_legacy_tables { Ok(rules.clone()) } else { worker(name) };
        Ok(Self {
            quick: worker("node")?,
            slow: worker("processes")?,
            printing: worker("rule-text")?,
            verdicts: evaluator("verdicts")?,
            translations: evaluator("translations")?,
            counters: spawn("counters", Some(has_counted))?,
            rules,
        })
    }

    pub fn ask(&self, need: Need) {
        let worker = match &need.query.topic {
            Topic::Owner(_) | Topic::Function(_) | Topic::KubeProxy(_) | Topic::Established(_) => &self.slow,
            Topic::RuleText(_) | Topic::Iptables(_) | Topic::ProxyTargets(_) => &self.printing,
            topic if topic.is_about_translation() => &self.translations,
            Topic::Counter(_) => &self.counters,
            Topic::Evaluation(_) => &self.verdicts,
            topic if topic.is_about_rules() => &self.rules,
            _ => &self.quick,
        };
        let _ = worker.try_send(need);
    }
}

/// The one thread that is given `has_counted` also keeps reading the counters.
fn serve(needs: &Receiver<Need>, events: &Events, mut has_counted: Option<oneshot::Sender<()>>) {
    let (mut backlog, mut reader, is_counting) = (Backlog::default(), Reader::default(), has_counted.is_some());
    loop {
        let next_sweep = if is_counting { reader.counters.sweep() } else { host::now() + Duration::from_hours(1) };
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
