//! Chooses an attempt's cause among all that its finders can find.

use model::{
    facts::cluster::Role,
    net::Hook,
    report::{Cause, Certainty},
    text,
};

use super::case::Case;

/// Looks for one kind of fault.
pub struct Finder {
    stage: Stage,
    effect: Effect,
    find: fn(&Case) -> Option<Cause>,
}

/// The places where a handshake can go wrong. Of two faults, the one at the earlier stage is the cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Checksum,
    OtherProxy,
    Conntrack,
    /// Whether the Service's rules are for this client and this address.
    ServiceMatch,
    Translation,
    /// To the node's own TCP, of a SYN that is for no Service.
    LocalDelivery,
    Forwarding,
    SourceValidation,
    Routing,
    Netfilter,
    Bridge,
    TrafficControl,
    NextHop,
    /// Routing and the like in the endpoint's pod.
    InsidePod,
    Server,
    ReplyTranslation,
    ReplyRouting,
    ReplyNextHop,
    BeyondNode,
    /// Wherever the packet was last seen.
    End,
}

/// What a fault does to the packet. At one stage, the earlier of these says more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Misdirects,
    Stops,
    Describes,
}

impl Finder {
    /// The fault lets the SYN go on, but not where the Service intends.
    pub const fn misdirects(stage: Stage, find: fn(&Case) -> Option<Cause>) -> Self {
        Self { stage, effect: Effect::Misdirects, find }
    }

    /// The fault ends the handshake.
    pub const fn stops(stage: Stage, find: fn(&Case) -> Option<Cause>) -> Self {
        Self { stage, effect: Effect::Stops, find }
    }

    /// It says how the handshake ended, where no other finder of its stage knows why.
    pub const fn describes(stage: Stage, find: fn(&Case) -> Option<Cause>) -> Self {
        Self { stage, effect: Effect::Describes, find }
    }

    fn rank(&self) -> (Stage, Effect) {
        (self.stage, self.effect)
    }
}

#[derive(Default)]
pub struct Diagnosis {
    pub cause: Option<Cause>,
    /// A fault on the way from which no failure followed.
    pub other_fault: Option<Cause>,
}

/// `finders` may come in any order.
pub fn sorted(finders: impl IntoIterator<Item = &'static Finder>) -> Vec<&'static Finder> {
    let mut finders = Vec::from_iter(finders);
    finders.sort_by_key(|finder| finder.rank());
    finders
}

/// Finders that rank below the cause are not run, since each may ask for facts that are dear to read.
pub fn choose(case: &Case, sorted_finders: &[&Finder]) -> Diagnosis {
    let mut other_fault = None;
    for equals in sorted_finders.chunk_by(|one, next| one.rank() == next.rank()) {
        let unknown = case.facts.unknown();
        let found = equals.iter().filter_map(|finder| (finder.find)(case));
        let Some(mut cause) = found.min_by_key(|cause| (cause.certainty != Certainty::Observed, cause.code)) else {
            continue;
        };
        if equals[0].effect == Effect::Misdirects {
            // The Service may have been as the SYN found it, and the connection worked.
            if case.facts.has_any_changed() && case.may_have_worked() {
                continue;
            }
            if case.facts.has_any_changed() {
                cause.certainty = Certainty::Inferred;
            }
            if has_reached_right_server(case) || would_fail_anyway(case) {
                other_fault = other_fault.or(Some(cause));
                continue;
            }
        }
        return Diagnosis { cause: Some(limit_certainty(case, cause, &unknown)), other_fault };
    }
    Diagnosis { cause: None, other_fault }
}

/// A node-local DNS cache takes a ClusterIP for itself, and a load balancer may be a real machine.
pub fn has_reached_right_server(case: &Case) -> bool {
    let is_answered = case.is_answered() || (case.is_predicted() || case.may_have_worked()) && case.is_taken_on_node();
    let is_right = |intent: &super::intent::Intent| match case.transmission.dnat {
        Some(target) => intent.has_endpoint(target) == Some(true),
        None => intent.role != Role::NodePort,
    };
    is_answered && case.intent.as_ref().is_some_and(is_right)
}

/// Whether the node's firewall stopped the SYN on its way out, which is the way to a right endpoint too.
fn would_fail_anyway(case: &Case) -> bool {
    let is_on_way_out = |hook| match hook {
        Some(hook) => hook != Hook::Input,
        None => case.is_local(case.target().ip) == Some(false),
    };
    let dropped = case.netfilter_drop().filter(|dropped| dropped.is_on_node());
    case.transmission.dnat.is_some() && dropped.is_some_and(|dropped| is_on_way_out(dropped.known_hook()))
}

/// A prediction has seen nothing. And a finder that ranks higher may have lacked the fact that it needed.
fn limit_certainty(case: &Case, cause: Cause, unknown: &[&str]) -> Cause {
    if case.is_predicted() {
        return Cause { certainty: Certainty::Inferred, ..cause };
    }
    if unknown.is_empty() {
        return cause;
    }
    let doubt = format!("kptrace could not read {}, which might have shown another cause.", text::list(unknown));
    Cause { certainty: Certainty::Inferred, ..cause }.because(doubt)
}
