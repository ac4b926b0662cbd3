//! The incidents of one established connection, and whether they add up to a failure. Pure: no facts and no clock.

use std::time::Duration;

use model::{
    incident::{Connection, Incident, Kind},
    report::Direction,
    time::Moment,
};

/// By then TCP has sent a segment four times, so a few losses are no stall.
pub const STALL: Duration = Duration::from_secs(2);
/// How long before the first retransmission, or a reset, the incident that led to it may have been.
const LEAD_TIME: Duration = Duration::from_millis(1100);
/// A server sends its SYN-ACK again after a second, and each gets the same ACK.
const REPEAT: Duration = Duration::from_millis(900);
const FIRST_KEPT: usize = 8;
const MAX_INCIDENTS: usize = 32;

pub struct History {
    /// The first few and the latest. Never empty.
    incidents: Vec<Incident>,
}

/// How a connection has failed, or may have.
#[derive(Clone, Copy)]
pub enum Trouble<'a> {
    Reset(&'a Incident),
    /// With its latest retransmission, gap or zero window.
    Stall(&'a Incident),
    /// With the latest drop of an acknowledgement that is dropped each time.
    DroppedAcknowledgement(&'a Incident),
    /// The drop by which the probes first met the connection. They cannot have seen a reset that came with it.
    Stray(&'a Incident),
}

impl<'a> Trouble<'a> {
    pub fn incident(self) -> &'a Incident {
        let (Self::Reset(it) | Self::Stall(it) | Self::DroppedAcknowledgement(it) | Self::Stray(it)) = self;
        it
    }

    pub fn began(self) -> Moment {
        if let Self::Stall(latest) = self { latest.sender.stuck_since } else { self.incident().time }
    }

    /// From when it counts.
    pub fn due(self) -> Moment {
        if let Self::Stall(latest) = self { latest.time.max(self.began() + STALL) } else { self.began() }
    }
}

impl History {
    pub fn new(first: Incident) -> Self {
        Self { incidents: vec![first] }
    }

    pub fn add(&mut self, incident: Incident) {
        if self.incidents.len() == MAX_INCIDENTS {
            self.incidents.remove(FIRST_KEPT);
        }
        self.incidents.push(incident);
    }

    pub fn latest(&self) -> &Incident {
        &self.incidents[self.incidents.len() - 1]
    }

    /// As it was first seen, since a new conntrack entry may translate it otherwise.
    pub fn connection(&self) -> &Connection {
        &self.incidents[0].connection
    }

    /// Those that may have led to it, or followed from it.
    pub fn around(&self, trouble: Trouble) -> impl DoubleEndedIterator<Item = &Incident> + Clone {
        let from = trouble.began() - LEAD_TIME;
        self.incidents.iter().filter(move |incident| incident.time >= from)
    }

    pub fn reset(&self) -> Option<&Incident> {
        self.incidents.iter().find(|incident| incident.kind == Kind::Reset)
    }

    pub fn trouble(&self) -> Option<Trouble<'_>> {
        let stalls = [Direction::Request, Direction::Reply].into_iter().filter_map(|direction| self.stall(direction));
        // A gap says least, and a client's silence is seldom the cluster's fault.
        let stall = stalls.min_by_key(|it| (it.kind == Kind::Gap, it.data_direction() == Direction::Reply));
        (self.reset().map(Trouble::Reset))
            .or_else(|| self.dropped_acknowledgement().filter(|_| stall.is_none()).map(Trouble::DroppedAcknowledgement))
            .or(stall.map(Trouble::Stall))
            .or_else(|| self.stray().map(Trouble::Stray))
    }

    fn stall(&self, direction: Direction) -> Option<&Incident> {
        let is_about_progress = |it: &&Incident| {
            matches!(it.kind, Kind::Retransmission | Kind::Gap | Kind::ZeroWindow | Kind::Progress)
                && it.data_direction() == direction
        };
        let latest = self.incidents.iter().rfind(is_about_progress)?;
        // Otherwise the acknowledgements take another way, and this node cannot tell.
        (latest.kind != Kind::Progress && latest.sender.acknowledged == latest.sender.stuck_at).then_some(latest)
    }

    fn dropped_acknowledgement(&self) -> Option<&Incident> {
        let mut drops = self.incidents.iter().rev().take_while(|it| it.kind != Kind::Progress);
        let latest = drops.find(|it| it.kind == Kind::Drop && it.segment.length == 0)?;
        let is_same = |it: &Incident| {
            (it.direction, &it.place, it.segment.acknowledged)
                == (latest.direction, &latest.place, latest.segment.acknowledged)
        };
        drops.any(|it| is_same(it) && latest.time.since(it.time) >= REPEAT).then_some(latest)
    }

    fn stray(&self) -> Option<&Incident> {
        Some(&self.incidents[0]).filter(|first| first.kind == Kind::Drop && first.is_first_of_connection())
    }
}
