//! The open attempts, each an attempt of one or more parts, indexed by how their SYNs came and left.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use model::{
    net::Tuple,
    report::{Outcome, Report, Step},
    time::Moment,
};
use smol_str::SmolStr;

use super::{
    chain::{Identity, Part},
    node_coverage::NodeId,
    transit::Finding,
};

/// More nodes than any SYN goes through, short of a routing loop.
const MAX_PARTS: usize = 8;
/// What a report's entries in the indices and its short texts take.
const OVERHEAD: usize = 1536;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpenId(u64);

/// A sequence number alone is not enough, since a scanner may use one for every SYN.
type Key = (Identity, Tuple);

#[derive(Default)]
pub struct OpenAttempt {
    pub parts: Vec<Part>,
    pub shown: Option<Arc<Report>>,
    /// Whether a part has come or been revised since it was last composed.
    pub is_changed: bool,
    /// It stands until the parts change: what happens to a node later does not undo what it saw.
    pub finding: Option<Finding>,
    /// When it is next reviewed, if it waits.
    due: Option<Moment>,
    shown_weight: usize,
    /// As the total has it.
    weight: usize,
}

#[derive(Default)]
pub struct OpenAttempts {
    attempts: BTreeMap<OpenId, OpenAttempt>,
    /// Those that were answered and are whole, and those that were answered and wait for a part.
    healthy: BTreeSet<OpenId>,
    hopeful: BTreeSet<OpenId>,
    waiting: BTreeSet<(Moment, OpenId)>,
    by_part: HashMap<(NodeId, SmolStr), OpenId>,
    arrivals: HashMap<Key, OpenId>,
    departures: HashMap<Key, OpenId>,
    last: OpenId,
    weight: usize,
}

impl OpenAttempt {
    pub fn is_asked(&self) -> bool {
        self.parts.iter().any(|part| part.is_asked)
    }

    /// Returns the report if it is news. An attempt keeps the id under which it was first shown.
    pub fn show(&mut self, mut report: Arc<Report>) -> Option<Arc<Report>> {
        self.is_changed = false;
        match &self.shown {
            Some(shown) if shown.tells_same_story(&report) => return None,
            Some(shown) if shown.id != report.id => Arc::make_mut(&mut report).id = shown.id.clone(),
            _ => {}
        }
        let is_a_part = self.parts.iter().any(|part| Arc::ptr_eq(&part.report, &report));
        self.shown_weight = if is_a_part { 0 } else { weight(&report) };
        Some(self.shown.insert(report).clone())
    }

    /// A node that sees the same SYN as a new attempt has seen a new probe.
    fn has_room_for(&self, others: &[Part]) -> bool {
        let is_twin = |new: &Part| self.parts.iter().any(|it| (it.node, it.arrived) == (new.node, new.arrived));
        self.parts.len() + others.len() <= MAX_PARTS && !others.iter().any(is_twin)
    }
}

impl OpenAttempts {
    pub fn get(&self, id: OpenId) -> Option<&OpenAttempt> {
        self.attempts.get(&id)
    }

    pub fn get_mut(&mut self, id: OpenId) -> Option<&mut OpenAttempt> {
        self.attempts.get_mut(&id)
    }

    /// About how many bytes the attempts take.
    pub fn weight(&self) -> usize {
        self.weight
    }

    pub fn oldest(&self) -> Option<OpenId> {
        self.attempts.keys().next().copied()
    }

    pub fn healthy_count(&self) -> usize {
        self.healthy.len()
    }

    pub fn oldest_healthy(&self) -> Option<OpenId> {
        self.healthy.first().or(self.hopeful.first()).copied()
    }

    /// Whether a node other than the sender has an open attempt that began with this SYN.
    pub fn has_seen_arrive(&self, sender: &Part) -> bool {
        let merged = sender.identity().zip(sender.left).and_then(|key| self.get(*self.arrivals.get(&key)?));
        merged.is_some_and(|merged| merged.parts.iter().any(|part| sender.leads_to(part)))
    }

    /// Returns the part's attempt, and what had been shown of any attempt that it has swallowed.
    pub fn add(&mut self, part: Part) -> (OpenId, Vec<Arc<Report>>) {
        let name = (part.node, part.report.id.clone());
        let sequence = part.identity();
        let before = sequence.and_then(|sequence| self.departures.get(&(sequence, part.arrived)).copied());
        let after = sequence.zip(part.left).and_then(|key| self.arrivals.get(&key).copied());
        let fits = |id: &OpenId| self.get(*id).is_some_and(|merged| merged.has_room_for(std::slice::from_ref(&part)));
        let id = self.by_part.get(&name).copied().or(before.filter(fits)).or(after.filter(fits)).unwrap_or_else(|| {
            self.last.0 += 1;
            self.last
        });
        let mut merged = self.take(id).unwrap_or_default();
        merged.parts.retain(|old| (old.node, &old.report.id) != (name.0, &name.1));
        merged.parts.reserve_exact(if merged.parts.is_empty() { 2 } else { 1 });
        merged.parts.push(part);
        let mut swallowed = Vec::new();
        for other in [before, after].into_iter().flatten() {
            if self.get(other).is_some_and(|other| merged.has_room_for(&other.parts))
                && let Some(other) = self.take(other)
            {
                merged.parts.extend(other.parts);
                match merged.shown {
                    Some(_) => swallowed.extend(other.shown),
                    None => (merged.shown, merged.shown_weight) = (other.shown, other.shown_weight),
                }
            }
        }
        for part in &merged.parts {
            self.by_part.insert((part.node, part.report.id.clone()), id);
            self.arrivals.extend(part.identity().map(|sequence| ((sequence, part.arrived), id)));
            self.departures.extend(part.identity().zip(part.left).map(|key| (key, id)));
        }
        self.attempts.insert(id, OpenAttempt { is_changed: true, finding: None, due: None, weight: 0, ..merged });
        (id, swallowed)
    }

    /// Returns its attempt, if that has no open part left.
    pub fn close_part(&mut self, node: NodeId, attempt: SmolStr, syns: u32, now: Moment) -> Option<OpenId> {
        let name = (node, attempt);
        let id = *self.by_part.get(&name)?;
        let part = self.get_mut(id)?.parts.iter_mut().find(|it| (it.node, &it.report.id) == (name.0, &name.1))?;
        (part.syns, part.closed_at) = (syns, Some(now));
        self.get(id)?.parts.iter().all(|part| part.closed_at.is_some()).then_some(id)
    }

    /// To be called when an attempt has changed.
    pub fn weigh(&mut self, id: OpenId) {
        let Some(merged) = self.attempts.get_mut(&id) else { return };
        let weight = merged.shown_weight + merged.parts.iter().map(|part| part.weight).sum::<usize>();
        self.weight = self.weight + weight - std::mem::replace(&mut merged.weight, weight);
    }

    /// With `None` it waits for nothing but its parts' closing.
    pub fn schedule(&mut self, id: OpenId, due: Option<Moment>) {
        let Some(merged) = self.attempts.get_mut(&id) else { return };
        if let Some(earlier) = std::mem::replace(&mut merged.due, due) {
            self.waiting.remove(&(earlier, id));
        }
        self.waiting.extend(due.map(|due| (due, id)));
        if merged.parts.iter().all(|part| part.report.outcome == Outcome::Answered || part.report.is_one_way()) {
            if due.is_none() { &mut self.healthy } else { &mut self.hopeful }.insert(id);
        }
    }

    pub fn due_by(&self, now: Moment) -> Vec<OpenId> {
        self.waiting.iter().take_while(|(due, _)| *due <= now).map(|(_, id)| *id).collect()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns what was last shown of it.
    pub fn remove(&mut self, id: OpenId) -> Option<Arc<Report>> {
        self.take(id)?.shown
    }

    fn take(&mut self, id: OpenId) -> Option<OpenAttempt> {
        let merged = self.attempts.remove(&id)?;
        self.healthy.remove(&id);
        self.hopeful.remove(&id);
        merged.due.inspect(|due| _ = self.waiting.remove(&(*due, id)));
        self.weight -= merged.weight;
        for part in &merged.parts {
            self.by_part.remove(&(part.node, part.report.id.clone()));
            for (index, tuple) in [(&mut self.arrivals, Some(part.arrived)), (&mut self.departures, part.left)] {
                // A later probe may have taken the key.
                if let Some(key) = part.identity().zip(tuple).filter(|key| index.get(key) == Some(&id)) {
                    index.remove(&key);
                }
            }
        }
        Some(merged)
    }
}

/// About how many bytes it takes.
pub fn weight(report: &Report) -> usize {
    let cause = report.cause.iter().flat_map(|cause| cause.evidence.iter().chain([&cause.summary, &cause.fix.summary]));
    let rule = report.rule.iter().flat_map(|rule| rule.neighbours.iter().map(|(_, text)| text).chain(&rule.text));
    let texts = cause.chain(rule).chain(report.notes.iter().map(|note| &note.summary));
    let steps = report.path.capacity() * size_of::<Step>();
    let headers: usize = report.path.iter().map(|step| step.headers.len()).sum();
    OVERHEAD + steps + headers + texts.map(|text| text.len() + size_of::<String>()).sum::<usize>()
}
