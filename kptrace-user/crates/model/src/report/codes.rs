//! The codes of causes and notes, which scripts depend on.

use std::fmt;

use arrayvec::ArrayString;
use strum::{AsRefStr, EnumIter, EnumString};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, AsRefStr, EnumIter, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum CauseCode {
    AcceptQueueFull,
    AddressNotServed,
    BadChecksum,
    ConntrackClash,
    ConntrackFull,
    ConntrackInvalid,
    ConntrackLost,
    DuplicateAddress,
    EndpointGone,
    EndpointTerminating,
    FirewallDrop,
    FirewallReject,
    ForeignDnat,
    ForwardingDisabled,
    FragmentsLost,
    HairpinOff,
    IpsecPolicy,
    KernelDrop,
    LoopbackBind,
    LostInTransit,
    MartianSource,
    Misrouted,
    MtuBlackHole,
    NeighbourTableFull,
    NeighbourUnreachable,
    NetworkPolicy,
    NoEndpoints,
    NoListener,
    NoLocalEndpoints,
    NoReply,
    NoRoute,
    NoSourcePort,
    NotMasqueraded,
    PortReuse,
    PortTaken,
    ProtocolMismatch,
    ProxyNotVisible,
    QueueDrop,
    ReceiveBufferFull,
    RedirectedInPod,
    ReplyLost,
    ReplyMisrouted,
    ReplyNotTranslated,
    ReplyRejected,
    ReplyWrongSource,
    ReversePathFilter,
    RoutingLoop,
    RulesMissing,
    ServerSilent,
    SnatExhausted,
    SocketFilter,
    SourceRange,
    StaleConntrack,
    StaleRule,
    SynQueueFull,
    TargetPortClosed,
    TcDrop,
    TooBigBlocked,
    Untracked,
    WrongFamilyBind,
    WrongMac,
    WrongServicePort,
    WrongTunnelPeer,
    #[strum(default, transparent)]
    Other(OtherCode),
}

impl fmt::Display for CauseCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_ref())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, AsRefStr, EnumIter, EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum NoteCode {
    DatagramsDropped,
    DnsError,
    EarlierDatagramFailed,
    EarlierSynFailed,
    EbpfProxy,
    EventsLost,
    InputRuleIrrelevant,
    KubeletProbe,
    ListenerBypassed,
    LocalClient,
    MssExceedsMtu,
    OneWay,
    OtherFault,
    OtherPortsForwarded,
    Recovered,
    Reset,
    Slow,
    Stalled,
    SyncPending,
    TracepointSkipped,
    TwoRuleSets,
    WrongCluster,
    #[strum(default, transparent)]
    Other(OtherCode),
}

/// A code that an agent of a later release has given. It is passed on as it came.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OtherCode(ArrayString<40>);

impl From<&str> for OtherCode {
    /// A code is shown as it is and becomes a metric's label, so other text becomes `unknown`.
    fn from(text: &str) -> Self {
        let is_word =
            |word: &str| !word.is_empty() && word.chars().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit());
        match ArrayString::from(text) {
            Ok(code) if text.split('-').all(is_word) => Self(code),
            _ => Self::from("unknown"),
        }
    }
}

impl AsRef<str> for OtherCode {
    fn as_ref(&self) -> &str {
        &self.0
    }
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
        let notes = NoteCode::iter().map(|code| code.as_ref().to_owned());
        let mut codes: Vec<String> = CauseCode::iter().map(|code| code.to_string()).chain(notes).collect();
        // `Other` has no code of its own.
        codes.retain(|code| !code.is_empty());
        documented.sort();
        codes.sort();
        assert_eq!(documented, codes);
    }

    #[test]
    fn an_unknown_code_is_kept_if_it_looks_like_one() {
        let shown = |text: &str| CauseCode::from(text).to_string();
        assert_eq!(CauseCode::from("no-route"), CauseCode::NoRoute);
        assert_eq!(shown("cable-cut"), "cable-cut");
        assert_eq!([shown("\x1b[2J"), shown(""), shown(&"x".repeat(41))], ["unknown"; 3]);
    }
}
