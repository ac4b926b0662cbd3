//! The facts as one diagnosis sees them: in one namespace, at one moment.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use super::{Answer, Need, Query, Store, Topic, history::Choice};
use crate::{
    net::{Namespace, Protocol},
    time::Moment,
};

/// Only `Known` can show that something is absent.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub enum Reading<T> {
    Known(T),
    Unreadable,
    /// It has been asked for, and the diagnosis runs again when it comes.
    Pending,
}

impl<T> Reading<T> {
    pub fn known(self) -> Option<T> {
        match self {
            Self::Known(answer) => Some(answer),
            Self::Unreadable | Self::Pending => None,
        }
    }
}

/// What one diagnosis asked for and did not get.
#[derive(Default)]
pub struct Gaps {
    pending: RefCell<Vec<Need>>,
    /// In words, what could have decided between causes.
    unknown: RefCell<Vec<&'static str>>,
    has_changed_since: Cell<bool>,
    turns_on_client_port: Cell<bool>,
}

impl Gaps {
    /// Whether its answers hold as well for the same client's next port, a moment later.
    pub fn holds_for_next(&self) -> bool {
        !self.has_changed_since.get() && !self.turns_on_client_port.get()
    }

    pub fn into_needs(self) -> Vec<Need> {
        self.pending.into_inner()
    }
}

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    store: &'a Store,
    gaps: &'a Gaps,
    namespace: Namespace,
    protocol: Protocol,
    /// When the thing to explain happened.
    moment: Moment,
    waits_for_later_reading: bool,
    is_for_detail: bool,
}

impl<'a> Facts<'a> {
    /// The node's facts at `moment`. An answer from shortly before will do.
    pub fn new(store: &'a Store, gaps: &'a Gaps, moment: Moment) -> Self {
        Self {
            store,
            gaps,
            namespace: store.node,
            protocol: Protocol::Tcp,
            moment,
            waits_for_later_reading: false,
            is_for_detail: false,
        }
    }

    pub fn at(self, moment: Moment) -> Self {
        Self { moment, ..self }
    }

    pub fn inside(self, namespace: Namespace) -> Self {
        Self { namespace, ..self }
    }

    /// Whose sockets, Service ports and rules are meant.
    pub fn of(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// Waits for a reading from after the moment, which shows whether an earlier answer still held.
    pub fn confirmed(self) -> Self {
        Self { waits_for_later_reading: true, ..self }
    }

    /// As they were `delay` after the moment.
    pub fn after(self, delay: Duration) -> Self {
        self.confirmed().at(self.moment + delay)
    }

    /// For questions whose answers add detail, and cannot change which cause is given.
    pub fn for_detail(self) -> Self {
        Self { is_for_detail: true, ..self }
    }

    /// For what seldom changes and is dear to read, so that an answer from shortly before will do.
    pub fn unconfirmed(self) -> Self {
        Self { waits_for_later_reading: false, ..self }
    }

    /// The same for details.
    pub fn recent(self) -> Self {
        self.unconfirmed().for_detail()
    }

    /// For a diagnosis that starts again, from a point at which only `unknown` was lacking.
    pub fn anew(self, unknown: Vec<&'static str>) -> Self {
        self.gaps.unknown.replace(unknown);
        self.gaps.has_changed_since.take();
        self
    }

    /// Whether a question asked so far is pending.
    pub fn is_waiting(&self) -> bool {
        !self.gaps.pending.borrow().is_empty()
    }

    /// In words, the facts asked for so far that are not known and could have decided between causes.
    pub fn unknown(&self) -> Vec<&'static str> {
        self.gaps.unknown.borrow().clone()
    }

    /// Whether a fact asked for so far is known to have changed after the moment.
    pub fn has_any_changed(&self) -> bool {
        self.gaps.has_changed_since.get()
    }

    /// Notes that a rule tells this client's ports apart.
    pub fn turn_on_client_port(&self) {
        self.gaps.turns_on_client_port.set(true);
    }

    pub(super) fn ask(&self, topic: Topic) -> Reading<&'a Answer> {
        let words = topic.words().filter(|_| !self.is_for_detail);
        let namespace = if topic.is_same_in_every_namespace() { self.store.node } else { self.namespace };
        let protocol = if topic.depends_on_protocol() { self.protocol } else { Protocol::Tcp };
        let reading = self.look_up(Query { namespace, protocol, topic });
        if let (None, Some(words)) = (reading.known(), words)
            && !self.gaps.unknown.borrow().contains(&words)
        {
            self.gaps.unknown.borrow_mut().push(words);
        }
        reading
    }

    fn look_up(&self, query: Query) -> Reading<&'a Answer> {
        let held = self.store.answers.get(&query);
        let usual_age = query.topic.max_age_of(held.and_then(|held| held.history.last_answer()));
        let max_age =
            if self.waits_for_later_reading && !query.topic.never_changes() { Duration::ZERO } else { usual_age };
        let Some((held, choice)) = held.and_then(|held| Some((held, held.history.at(self.moment, max_age)?))) else {
            return self.ask_for(Need { query, not_before: self.moment - max_age });
        };
        let Choice { version, has_changed_since } = choice;
        if has_changed_since {
            self.gaps.has_changed_since.set(true);
        } else if self.moment.since(version.until) > usual_age / 2 && !held.is_being_renewed.replace(true) {
            self.store.renewals.borrow_mut().push(Need { query, not_before: self.moment });
        }
        version.answer.as_ref().map_or(Reading::Unreadable, Reading::Known)
    }

    fn ask_for(&self, need: Need) -> Reading<&'a Answer> {
        if self.store.lacks(&need) {
            return Reading::Unreadable;
        }
        let mut pending = self.gaps.pending.borrow_mut();
        if !pending.contains(&need) {
            pending.push(need);
        }
        Reading::Pending
    }
}
