//! What conntrack knows of a packet, and the matches that ask it.

use super::{
    End, MarkBits, Truth,
    matches::{address, each, ports},
};
use crate::save::options::RuleOption;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tracking {
    Tracked(Connection),
    Untracked,
    /// It has no entry, as a SYN-ACK whose SYN went another way.
    Invalid,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub stage: Stage,
    /// The ends of its first packet, before any NAT.
    pub client: End,
    pub server: End,
    pub dnat: Translation,
    pub snat: Translation,
    pub mark: MarkBits,
}

impl Connection {
    /// The entry that a first packet creates.
    pub fn first(client: End, server: End) -> Self {
        let pending = Translation::Pending;
        Self { stage: Stage::New, client, server, dnat: pending, snat: pending, mark: MarkBits::ZERO }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// From the client, and nothing has come back yet.
    New,
    /// From the client, which may have had an answer: a repeated SYN, or a tunnel's later packet.
    Repeated,
    Reply,
}

/// What NAT has done to one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translation {
    /// The nat chains for this end are yet to run. They run once for each connection.
    Pending,
    Unchanged,
    Changed,
    /// They have run, with an unknown result.
    Unknown,
}

impl Translation {
    pub(super) fn is_changed(self) -> Truth {
        match self {
            Self::Pending | Self::Unchanged => Truth::No,
            Self::Changed => Truth::Yes,
            Self::Unknown => Truth::Undecided,
        }
    }
}

impl Tracking {
    /// `-m conntrack` and `-m state`.
    pub(super) fn matches(&self, options: &[RuleOption]) -> Truth {
        let is_state = |option: &RuleOption| ["--ctstate", "--state"].contains(&option.name);
        let states = options.iter().filter(|option| is_state(option));
        let states = states.map(|option| self.is_in_any(option.value).negated_if(option.is_negated));
        let others = match self {
            Self::Tracked(connection) => {
                each(options.iter().filter(|option| !is_state(option)), |option| connection.matches(option))
            }
            // With no entry, the kernel lets the state alone decide, and fails a match that names none.
            Self::Untracked | Self::Invalid => options.iter().any(is_state).into(),
            Self::Unknown => Truth::Undecided,
        };
        Truth::all(states).min(others)
    }

    fn is_in_any(&self, states: &str) -> Truth {
        let names = |wanted| states.split(',').any(|state| state == wanted);
        if matches!(self, Self::Tracked(_)) && names("NEW") && names("ESTABLISHED") {
            return Truth::Yes;
        }
        Truth::any(states.split(',').map(|state| self.is_in_state(state)))
    }

    fn is_in_state(&self, state: &str) -> Truth {
        match (self, state) {
            (Self::Unknown, _) => Truth::Undecided,
            (Self::Untracked, _) => (state == "UNTRACKED").into(),
            (Self::Invalid, _) => (state == "INVALID").into(),
            (Self::Tracked(connection), "DNAT") => connection.dnat.is_changed(),
            (Self::Tracked(connection), "SNAT") => connection.snat.is_changed(),
            (Self::Tracked(connection), "NEW" | "ESTABLISHED") => match connection.stage {
                Stage::Repeated => Truth::Undecided,
                stage => ((stage == Stage::New) == (state == "NEW")).into(),
            },
            (Self::Tracked(_), "RELATED" | "INVALID" | "UNTRACKED") => Truth::No,
            (Self::Tracked(_), _) => Truth::Undecided,
        }
    }
}

impl Connection {
    fn matches(&self, option: &RuleOption) -> Truth {
        match option.name {
            "--ctorigsrc" => address(self.client, option.value),
            "--ctorigdst" => address(self.server, option.value),
            "--ctorigsrcport" => ports(self.client, option.value),
            "--ctorigdstport" => ports(self.server, option.value),
            "--ctdir" => ((self.stage == Stage::Reply) == (option.value == "REPLY")).into(),
            _ => Truth::Undecided,
        }
    }
}
