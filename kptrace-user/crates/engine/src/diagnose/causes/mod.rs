//! The causes, one to a file, each with its evidence, words and fix.

use model::report::{Cause, CauseCode, Direction, Fix};

use super::{case::Case, decision::Basis};
use crate::attempt::PacketDrop;

/// The cause is the first point where the path leaves what the Service intends, so where several
/// fit, the earlier one wins.
const FINDERS: &[fn(&Case) -> Option<Cause>] = &[
    // These keep the SYN from its translation.
    bad_checksum::find,
    source_range::find,
    conntrack_full::find,
    // No translation, or the wrong one.
    proxy_not_visible::find,
    untracked::find,
    stale_conntrack::find,
    address_not_served::find,
    rules_missing::find,
    no_listener::find,
    foreign_dnat::find,
    stale_rule::find,
    // Netfilter stopped it.
    no_servers::find,
    no_endpoints::find,
    no_local_endpoints::find,
    network_policy::find,
    snat_exhausted::find,
    // The rest of the stack did.
    forwarding_disabled::find,
    reverse_path_filter::find,
    no_route::find,
    firewall::find,
    hairpin_off::find,
    tc_drop::find,
    reply_not_translated::find,
    reply_misrouted::find,
    neighbour_unreachable::find,
    // It reached a server, or left the node.
    accept_queue_full::find,
    target_port_closed::find,
    remote_error::find,
    reply_lost::find,
    no_reply::find,
    kernel_drop::find,
];

mod accept_queue_full;
mod address_not_served;
mod bad_checksum;
mod conntrack_full;
mod firewall;
mod foreign_dnat;
mod forwarding_disabled;
mod hairpin_off;
mod kernel_drop;
mod neighbour_unreachable;
mod network_policy;
mod no_endpoints;
mod no_listener;
mod no_local_endpoints;
mod no_reply;
mod no_route;
mod no_servers;
mod proxy_not_visible;
mod remote_error;
mod reply_lost;
mod reply_misrouted;
mod reply_not_translated;
mod reverse_path_filter;
mod rules_missing;
mod snat_exhausted;
mod source_range;
mod stale_conntrack;
mod stale_rule;
mod target_port_closed;
mod tc_drop;
mod untracked;

pub use forwarding_disabled::{forwarding_fix, forwarding_switch};
pub use rules_missing::restore_service_jump;

pub fn find(case: &Case) -> Option<Cause> {
    FINDERS.iter().find_map(|finder| finder(case))
}

impl Case<'_> {
    /// The kernel's own words for a drop.
    fn drop_evidence(&self, dropped: PacketDrop) -> String {
        // Finding a function takes long, and every verdict's is the same.
        let location = Some(dropped.drop.location).filter(|_| dropped.drop.reason.as_deref() != Some("NETFILTER_DROP"));
        let function = location
            .and_then(|location| self.facts.function(location))
            .map(|name| format!(" in {name}"))
            .unwrap_or_default();
        let reason = dropped.drop.reason.as_ref().map(|reason| format!(" with reason {reason}")).unwrap_or_default();
        format!("The kernel freed the {}{function}{reason}.", dropped.packet_name())
    }

    /// Which rule gave the verdict, if that is known.
    fn verdict_evidence(&self) -> Option<String> {
        let verdict = self.verdict.as_ref()?;
        let name = verdict.name();
        Some(match verdict.basis {
            Basis::Trace => format!("The verdict came from {name}."),
            Basis::Counter => format!("Only {name} fits that drop, and its counter rose."),
            Basis::Text => format!("By the rules' text, the verdict came from {name}."),
            Basis::PolicyCounter => format!("The counter of {name} rose."),
        })
    }

    fn kube_proxy_evidence(&self) -> Option<String> {
        let health = self.facts.kube_proxy(())?;
        let mode = health.mode.as_ref().map(|mode| format!(" in {mode} mode")).unwrap_or_default();
        Some(match (&health.process, health.status) {
            (Some(process), _) if health.is_stopped => format!("{process} is stopped, so it syncs nothing."),
            (_, Some(200)) => format!(
                "kube-proxy runs{mode} and calls itself healthy, which says nothing of rules that others changed."
            ),
            (_, Some(status)) => {
                format!("kube-proxy runs{mode}, but its /healthz answers {status}: its syncs are failing or late.")
            }
            (Some(process), None) => format!("{process} runs, but its /healthz on port 10256 does not answer."),
            (None, None) => {
                "No kube-proxy process is visible on this node, and nothing answers on its health port 10256.".into()
            }
        })
    }
}
