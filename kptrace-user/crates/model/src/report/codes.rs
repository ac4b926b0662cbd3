//! The codes of causes and notes, which scripts depend on.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CauseCode {
    AcceptQueueFull,
    AddressNotServed,
    BadChecksum,
    ConntrackFull,
    FirewallDrop,
    FirewallReject,
    ForeignDnat,
    ForwardingDisabled,
    HairpinOff,
    KernelDrop,
    LoopbackBind,
    LostInTransit,
    NeighbourUnreachable,
    NetworkPolicy,
    NoEndpoints,
    NoListener,
    NoLocalEndpoints,
    NoReply,
    NoRoute,
    PortTaken,
    ProxyNotVisible,
    ReplyLost,
    ReplyMisrouted,
    ReplyNotTranslated,
    ReversePathFilter,
    RulesMissing,
    SnatExhausted,
    SourceRange,
    StaleConntrack,
    StaleRule,
    TargetPortClosed,
    TcDrop,
    Untracked,
}

impl fmt::Display for CauseCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum NoteCode {
    EarlierSynFailed,
    EbpfProxy,
    EventsLost,
    InputRuleIrrelevant,
    ListenerBypassed,
    LocalClient,
    MssExceedsMtu,
    OtherPortsForwarded,
    TracepointSkipped,
    TwoRuleSets,
    WrongCluster,
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_has_a_row_for_each_code_and_no_other() {
        let manual = include_str!("../../../../../docs/causes.md");
        let mut documented: Vec<&str> =
            manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
        let mut codes: Vec<&str> =
            CauseCode::iter().map(<&str>::from).chain(NoteCode::iter().map(<&str>::from)).collect();
        documented.sort();
        codes.sort();
        assert_eq!(documented, codes);
    }
}
